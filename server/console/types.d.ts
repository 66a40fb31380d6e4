// Shared types, mostly the fields of API responses that the console reads. /openapi.json has the full schemas.

import type { JsonNode } from "./json.js";

/** The CSS class that colors a badge or a notice. */
export type Severity = "good" | "warn" | "bad" | "info";

export interface Placement {
  origin: string;
  index: number;
  writer: string;
  time: string;
  kind: string;
  branch?: string;
}

export interface Receipt {
  id: string;
  receipt: JsonNode;
  placements: Placement[];
}

/** The feed heads at which a query was evaluated. */
export interface Coverage {
  /** The query's filters, with relative times converted to absolute ones. */
  query: [string, string][];
  as_of: string;
  heads: { origin: string; size: number; cosigned_size: number; stale_seconds: number | null }[];
  missing_replicas: string[];
}

export interface SearchResult extends Coverage {
  receipts: Receipt[];
  next: string | null;
}

export interface Counts extends Coverage {
  count: number;
  groups: { key: string | null; count: number }[];
  bucket_seconds?: number;
}

export interface Feed {
  origin: string;
  size: number;
  root: string;
  branch?: string;
  cosignable: boolean;
  cosigned_size: number;
  cosignature_age_seconds: number | null;
}

export interface Peer {
  name: string;
  role: string;
  url: string | null;
  connected: boolean;
  lag: number | null;
  last_heard_seconds: number | null;
  faults: number;
}

export interface Status {
  superroot: string;
  replica: { name: string; role: string | null };
  quorum: string;
  feeds: Feed[];
  peers: Peer[];
  shards: Shard[];
  alarms: string[];
  notes: string[];
}

export interface Policy {
  policy: string;
  fingerprint: string;
}

export interface CaseEdit {
  title?: string;
  status?: string;
  assignee?: string | null;
  note?: string;
  link?: string[];
  unlink?: string[];
}

export interface Case {
  id: string;
  title: string;
  status: "open" | "investigating" | "closed";
  assignee: string | null;
  notes: { by: string; time: string; text: string }[];
  receipts: string[];
  history: { origin: string; index: number; writer: string; time: string; edit: CaseEdit }[];
}

/** The body of a broker receipt. Any writer can log a receipt of this type, so every field is untrusted. */
export interface BrokerRecord {
  step?: string;
  outcome?: string;
  broker?: string;
  agent?: string;
  target?: string;
  request?: string;
  refs?: string[];
  why?: string;
  shown?: string;
  expires?: string;
  approvers?: string[];
  sink?: string;
  row_count?: number;
  sqlstate?: string;
}

/** A broker record, with its receipt id and the writer and time of its first placement. */
export interface BrokerEntry {
  id: string;
  writer: string;
  time: string;
  record: BrokerRecord;
}

export interface QuarantinedBatch {
  batch: string;
  epoch: number;
  entries: number;
  was_final: boolean;
  verdict: string | null;
}

export interface Epoch {
  epoch: number;
  token: number;
  forced: boolean;
  reason: string;
  group: { name: string }[];
}

export interface Shard {
  shard: string;
  state: "active" | "no_majority" | "frozen" | "contested" | "stopped";
  epoch: number;
  token: number;
  minter: string | null;
  fence: string;
  thresholds: { m_code: number; n_code: number; m_pol: number; n_pol: number };
  records: string[];
  quarantine: QuarantinedBatch[];
}

export interface PendingRequest {
  id: string;
  requester: string;
  purpose: string;
  state: string;
  received: string;
  request: { destination?: string } | null;
}

export interface Signer {
  purposes: { name: string; kind: string | null; mode: string; alarm: string | null }[];
  requesters: { name: string; state: string; locked_until: string | null }[];
  open: PendingRequest[];
  live: number;
  ended: Record<string, number>;
  throttled: Record<string, number>;
}
