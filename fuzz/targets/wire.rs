//! The peer protocols: gossip messages, shard messages, chunks and blocks. The first byte selects the format.
#![no_main]

use counterfoil_fuzz::{corpus::write_seeds, frames::repair_checksums, replica::SAMPLE_REPLICA, samples::derive_key};
use counterfoil_gossip::Message;
use counterfoil_log::{
    Chunk,
    audit::FeedReplay,
    block::{self, Block},
};
use counterfoil_mint::peer::wire::{KeyRequest, MemberRequest, PeerEnvelope, PeerRequest, encode_postcard};
use counterfoil_verify::{Hash, SignedCheckpoint, shard::Ballot};

const GOSSIP_TAG: u8 = 0;
const SHARD_TAG: u8 = 1;
const CHUNK_TAG: u8 = 2;
const BLOCK_TAG: u8 = 3;
const SALT_BYTES: usize = 16;

libfuzzer_sys::fuzz_target!(init: seed_corpus(), |data: &[u8]| match data {
    [GOSSIP_TAG, bytes @ ..] => fuzz_gossip_message(bytes),
    [SHARD_TAG, bytes @ ..] => fuzz_shard_message(bytes),
    [CHUNK_TAG, bytes @ ..] => fuzz_chunk(bytes),
    [BLOCK_TAG, entry_count, records @ ..] => fuzz_block(*entry_count, records),
    _ => {}
});

fn fuzz_gossip_message(bytes: &[u8]) {
    let Some(message) = Message::decode(bytes) else { return };
    assert_eq!(Message::decode(&message.encode()), Some(message));
}

fn fuzz_shard_message(bytes: &[u8]) {
    let Ok(envelope) = postcard::from_bytes::<PeerEnvelope>(bytes) else { return };
    let encoded = encode_postcard(&envelope);
    assert_eq!(encode_postcard(&postcard::from_bytes::<PeerEnvelope>(&encoded).unwrap()), encoded);
}

fn fuzz_chunk(bytes: &[u8]) {
    let Ok(mut chunk) = Chunk::decode(bytes) else { return };
    assert_eq!(Chunk::decode(&chunk.encode()).unwrap(), chunk);
    chunk.frames = repair_checksums(&chunk.frames).into();
    let target = SignedCheckpoint::new(&chunk.origin, chunk.signed_head.head, Vec::new());
    let mut replay = FeedReplay::new(target, vec![1]);
    let Ok(_) = replay.add_chunk(&chunk) else { return };
    let _ = replay.finish(&[]);
}

/// Builds a block from the uncompressed `records`, because a fuzzer mutates compressed data poorly, and decodes it.
fn fuzz_block(entry_count: u8, records: &[u8]) {
    let first_index = 0_u64;
    let mut payload = first_index.to_le_bytes().to_vec();
    payload.extend(u32::from(entry_count).to_le_bytes());
    payload.extend((records.len() as u32).to_le_bytes());
    payload.extend(vec![0; SALT_BYTES * usize::from(entry_count)]);
    payload.extend(zstd::bulk::compress(records, 1).unwrap());
    let Some(block) = Block::decode(&payload) else { return };

    let entries: Vec<_> = block.entries().collect();
    let mut frames = Vec::new();
    block::encode_blocks(&mut frames, first_index, &entries, |_, _, _| {});
    assert_eq!(block::collect_entries(&Block::decode_all(&frames, first_index, u64::MAX).unwrap()), entries);

    let mut erased_block = block.clone();
    erased_block.erase_body(first_index, Hash::default());
    assert_eq!(erased_block.entry(first_index).encode_leaf(), entries[0].encode_leaf());
}

fn write_tagged_seed(tag: u8, bytes: &[u8]) {
    write_seeds("wire", [[&[tag], bytes].concat()]);
}

fn seed_corpus() {
    let chunk = &SAMPLE_REPLICA.chunk;
    let records = &SAMPLE_REPLICA.records;
    let head = chunk.signed_head.head;
    let hash = Hash::default();
    let messages = [
        Message::Hello { credentials: records.clone(), boot_id: hash },
        Message::FetchRequest {
            origin: chunk.origin.clone(),
            target_head: head,
            known_heads: vec![head],
            is_repair: false,
        },
        Message::Entries { chunk: chunk.clone().into(), tip: head, cosigned_checkpoints: Vec::new(), is_repair: false },
    ];
    for message in messages {
        write_tagged_seed(GOSSIP_TAG, &message.encode());
    }

    let ballot = Ballot { round: 1, boot_id: 1 };
    let group = vec![derive_key("a").cosignature_verifier()];
    let requests = [
        PeerRequest::Member(hash, MemberRequest::Endorse { record: records[0].clone(), ballot }),
        PeerRequest::Key(KeyRequest::DkgBegin { session: hash, group, threshold: 2 }),
    ];
    for request in requests {
        write_tagged_seed(SHARD_TAG, &encode_postcard(&PeerEnvelope::Request(1, request)));
    }

    write_tagged_seed(CHUNK_TAG, &chunk.encode());

    // Two records: one with a leaf header and the body `{}`, and one that reuses the header and is erased.
    let header = chunk.decode_blocks().unwrap()[0].entry(0).header.to_vec();
    let present_record = [&[1, header.len() as u8, 0][..], &header, b"\x02\0\0\0{}"].concat();
    let erased_record = [&[2][..], &[7; 64]].concat();
    let entry_count = 2;
    write_tagged_seed(BLOCK_TAG, &[vec![entry_count], present_record, erased_record].concat());
}
