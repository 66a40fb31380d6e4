//! Every parser reads back what was written, and either rejects mutated text or reads exactly what it says.

use std::{fmt::Debug, str::FromStr, sync::LazyLock};

use counterfoil_verify::{
    Error, Hash, Policy, Proof, SignedCheckpoint, SigningKey, VerifierKey,
    error::{CheckpointError, Format, NoteError, ParseError, Unsupported},
    leaf::{self, LeafHasher, LeafHeader, Time},
    merkle,
    note::{MAX_SIGNATURES, Note},
    proof::ProofExtra,
    record::Record,
    text,
    tile::{self, Tile},
    witness::AddCheckpointRequest,
};
use proptest::{prelude::*, sample::Index};

use crate::{
    assert_fails, build_proptest_config,
    fixture::{Cluster, Replica, build_leaves, derive_key},
};

struct Samples {
    cluster: Cluster,
    policy: Policy,
    proof: Proof,
}

static SAMPLES: LazyLock<Samples> = LazyLock::new(|| {
    let [a, b] = ["a", "b"].map(Replica::new);
    let cluster = Cluster::new("owner", &[&a, &b]);
    Samples { policy: cluster.build_policy(), proof: cluster.build_proof(&a, &[&a, &b]), cluster }
});

#[derive(Debug, Clone)]
struct Splice {
    position: Index,
    removed_count: usize,
    inserted: String,
}

#[derive(Debug, Clone)]
struct Mutation(Vec<Splice>);

fn generate_mutation() -> impl Strategy<Value = Mutation> {
    let removed_counts = prop_oneof![4 => 0..3usize, 1 => 0..400usize];
    let insertions =
        prop_oneof!["[\n\r \t+=/#\"0-9Aa—é\\x00]{0,2}", Just("\n\n".into()), Just("18446744073709551616".into())];
    let splices = (any::<Index>(), removed_counts, insertions).prop_map(|(position, removed_count, inserted)| Splice {
        position,
        removed_count,
        inserted,
    });
    prop::collection::vec(splices, 1..3).prop_map(Mutation)
}

impl Mutation {
    fn apply(&self, text: &str) -> String {
        let mut characters: Vec<char> = text.chars().collect();
        for Splice { position, removed_count, inserted } in &self.0 {
            let start = position.index(characters.len() + 1);
            characters.splice(start..characters.len().min(start + removed_count), inserted.chars());
        }
        characters.into_iter().collect()
    }

    /// Asserts that `original` round-trips. If its mutated text parses, asserts that that value does too, and returns
    /// the text and the value.
    fn assert_round_trip<T: FromStr<Err = Error> + ToString + PartialEq + Debug>(
        &self,
        original: &T,
    ) -> Option<(String, T)> {
        assert_eq!(original.to_string().parse::<T>().as_ref(), Ok(original));
        let mutated_text = self.apply(&original.to_string());
        let value: T = mutated_text.parse().ok()?;
        assert_eq!(value.to_string().parse::<T>().as_ref(), Ok(&value));
        Some((mutated_text, value))
    }

    /// Like [`Self::assert_round_trip`], for a format in which each value has one encoding.
    fn assert_exact_round_trip<T: FromStr<Err = Error> + ToString + PartialEq + Debug>(&self, original: &T) {
        if let Some((mutated_text, value)) = self.assert_round_trip(original) {
            assert_eq!(value.to_string(), mutated_text);
        }
    }
}

proptest! {
    #![proptest_config(build_proptest_config(2000))]

    #[test]
    fn notes_checkpoints_and_witness_requests_round_trip(
        mutation in generate_mutation(),
        old_size: u64,
        proof_length in 0..5u64,
    ) {
        let checkpoint = SAMPLES.proof.checkpoint.clone();
        mutation.assert_exact_round_trip(checkpoint.note());
        mutation.assert_exact_round_trip(&checkpoint);
        mutation.assert_exact_round_trip(&AddCheckpointRequest { old_size, proof: build_leaves(proof_length), checkpoint });
    }

    #[test]
    fn proofs_round_trip(mutation in generate_mutation(), has_extra: bool) {
        let original = Proof { extra: has_extra.then(|| b"any bytes".into()), ..SAMPLES.proof.clone() };
        if let Some((mutated_text, proof)) = mutation.assert_round_trip(&original) {
            let trim_lines = |text: &str| Vec::from_iter(text.lines().map(|line| line.trim_end().to_owned()));
            prop_assert_eq!(trim_lines(&proof.to_string()), trim_lines(&text::normalize_text(&mutated_text)));
        }
    }

    #[test]
    fn extra_data_round_trips(mutation in generate_mutation()) {
        let original = &SAMPLES.proof;
        let mutated_extra = mutation.apply(str::from_utf8(original.extra.as_ref().unwrap()).unwrap()).into_bytes();
        let proof = Proof { extra: Some(mutated_extra.clone()), ..original.clone() };
        if let Ok(extra) = ProofExtra::from_proof(&proof) {
            prop_assert_eq!(extra.encode(), mutated_extra);
            prop_assert_eq!(SAMPLES.policy.verify(&proof).is_ok(), proof == *original);
        }
    }

    #[test]
    fn policies_round_trip(mutation in generate_mutation()) {
        mutation.assert_round_trip(&SAMPLES.policy);
    }

    #[test]
    fn records_round_trip(mutation in generate_mutation(), record_index: Index, is_signed: bool) {
        let record = record_index.get(&SAMPLES.cluster.records);
        let original = if is_signed { record.clone() } else { Record::new(record.time(), record.change().clone()) };
        mutation.assert_exact_round_trip(&original);
        // A proposal that parses must still parse once it is signed.
        if let Ok(mutated) = mutation.apply(original.as_str()).parse::<Record>() {
            let signed = mutated.signed_with(&SAMPLES.cluster.first_owner);
            prop_assert_eq!(signed.as_str().parse(), Ok(signed));
        }
    }

    #[test]
    fn keys_and_hashes_round_trip(mutation in generate_mutation(), name in "[a-z/.:é]{1,12}") {
        let key = derive_key(&name);
        mutation.assert_round_trip(key.verifier());
        mutation.assert_round_trip(&key.cosignature_verifier());
        mutation.assert_round_trip(&Hash::digest(&name));
        prop_assert_eq!(*SigningKey::from_secret_text(&key.to_secret_text()).unwrap().seed(), *key.seed());
        if let Ok(mutated) = SigningKey::from_secret_text(&mutation.apply(&key.to_secret_text())) {
            prop_assert_eq!(mutated.verifier(), key.verifier());
        }
    }

    #[test]
    fn tile_paths_round_trip(
        mutation in generate_mutation(),
        level in prop::option::of(0..64u32),
        index: u64,
        width in 1..=256u64,
    ) {
        mutation.assert_exact_round_trip(&Tile { level, index, width });
        mutation.assert_exact_round_trip(&Tile { level, index: index % 2000, width });
    }

    #[test]
    fn entry_bundles_round_trip(
        entries in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..9), 1..9),
        truncated_length: Index,
    ) {
        let tile = Tile { level: None, index: 0, width: entries.len() as u64 };
        let mut bundle = Vec::new();
        for entry in &entries {
            tile::push_entry(&mut bundle, entry).unwrap();
        }
        prop_assert_eq!(tile::parse_entries(tile, &bundle).unwrap(), entries);
        prop_assert!(tile::parse_entries(tile, &bundle[..truncated_length.index(bundle.len())]).is_err());
    }

    #[test]
    fn leaves_and_times_round_trip(
        mutation in generate_mutation(),
        writer in "[A-Za-z0-9._@-]{1,64}",
        milliseconds in 0..1u64 << 47,
    ) {
        let header = LeafHeader { kind: leaf::DECISION_KIND, time: Time(milliseconds), writer: &writer };
        let commitment = Hash::digest(&writer);
        let encoded_header = header.encode().into_bytes();
        let original = leaf::encode_leaf(&encoded_header, &commitment);
        mutation.assert_round_trip(&header.time);
        prop_assert_eq!(leaf::split_leaf(&original), Ok((encoded_header.as_slice(), commitment)));
        prop_assert_eq!(LeafHeader::decode(&encoded_header), Ok(header));
        prop_assert_eq!(LeafHasher::default().hash_leaf(&encoded_header, &commitment), merkle::hash_leaf(&original));

        let mutated = mutation.apply(str::from_utf8(&original).unwrap()).into_bytes();
        if let Ok((encoded_header, commitment)) = leaf::split_leaf(&mutated)
            && let Ok(header) = LeafHeader::decode(encoded_header)
        {
            let json: serde_json::Value = serde_json::from_slice(&mutated).unwrap();
            prop_assert_eq!(&json["writer"], header.writer);
            prop_assert_eq!(&json["sha256"], &commitment.to_string());
        }
    }

    #[test]
    fn escaping_removes_control_characters_and_preserves_json(raw in "[\\x00-\\xff\u{2028}-\u{202e}😀]{0,12}") {
        let is_unprintable = |character: char| character.is_control() || character == '\u{202e}';
        prop_assert!(!text::escape_unprintable(&raw).contains(is_unprintable), "{:?}", raw);
        let json = serde_json::to_string(&raw).unwrap();
        prop_assert_eq!(serde_json::from_str::<String>(&text::escape_unprintable(&json)).unwrap(), raw);
    }
}

#[test]
fn later_format_versions_are_unsupported_rather_than_invalid() {
    let build_error = |format| Some(Error::Unsupported(Unsupported::Version(format)));
    let proof_text = SAMPLES.proof.to_string().replace("tlog-proof@v1", "tlog-proof@v2");
    assert_eq!(proof_text.parse::<Proof>().err(), build_error(Format::Proof));
    let record_text = SAMPLES.cluster.first_record.as_str().replace("record/v1", "record/v2");
    assert_eq!(record_text.parse::<Record>().err(), build_error(Format::Record));
    let proof = Proof { extra: Some(b"counterfoil/proof/v2\n".into()), ..SAMPLES.proof.clone() };
    assert_eq!(ProofExtra::from_proof(&proof).err(), build_error(Format::ProofExtra));
    assert_eq!(LeafHeader::decode(br#"{"v":2,"kind":"receipt""#).err(), build_error(Format::Leaf));
}

#[test]
fn proof_without_extra_data_is_reported_as_foreign() {
    let proof = Proof { extra: None, ..SAMPLES.proof.clone() };
    assert_fails!(SAMPLES.policy.verify(&proof), Error::Unsupported(Unsupported::ForeignProof));
}

#[test]
fn record_is_one_line_of_json_with_no_unknown_field() {
    let signed = &SAMPLES.cluster.first_record;
    let proposal = Record::new(signed.time(), signed.change().clone());
    for record in [signed, &proposal] {
        let parse_edited = |from, to| record.as_str().replacen(from, to, 1).parse::<Record>();
        assert_fails!(
            parse_edited(",\"change\"", ",\n\"change\""),
            Error::Malformed(ParseError::RecordControlCharacter)
        );
        assert_fails!(
            parse_edited(",\"change\"", ",\t\"change\""),
            Error::Malformed(ParseError::RecordControlCharacter | ParseError::Note(NoteError::ControlCharacter))
        );
        assert_fails!(parse_edited("{\"time", "{\"x\":1,\"time"), Error::Malformed(ParseError::RecordJson(_)));
    }
}

#[test]
fn checkpoint_keeps_its_extension_lines_and_needs_a_canonical_size() {
    let log_key = derive_key("log");
    let root = Hash::default().to_base64();
    let sign_and_parse = |text: &str| format!("{text}\n{}\n", log_key.sign(text)).parse::<SignedCheckpoint>();
    let extended = sign_and_parse(&format!("log\n7\n{root}\nextension\n")).unwrap();
    assert_eq!(extended.note().verify(log_key.verifier()), Ok(()));
    for size in ["07", "+7", "-1", " 7", "18446744073709551616"] {
        assert_eq!(sign_and_parse(&format!("log\n{size}\n{root}\n")), Err(CheckpointError::InvalidSize.into()));
    }
    assert_eq!(sign_and_parse(&format!("log\n\n{root}\n")), Err(CheckpointError::EmptyLine.into()));
}

#[test]
fn note_has_1_to_100_signatures() {
    let signature_line = format!("{}\n", derive_key("signer").sign("text\n"));
    let parse_note = |signature_count| format!("text\n\n{}", signature_line.repeat(signature_count)).parse::<Note>();
    assert_eq!(parse_note(MAX_SIGNATURES).unwrap().signatures.len(), 100);
    assert_eq!(parse_note(MAX_SIGNATURES + 1), Err(NoteError::TooManySignatures.into()));
    assert_eq!(parse_note(0), Err(NoteError::Truncated.into()));
}

#[test]
fn private_key_appears_in_no_error_and_no_debug_output() {
    let key = derive_key("alice");
    let secret_text = key.to_secret_text();
    let secret = secret_text.trim().splitn(5, '+').last().unwrap();
    let errors = [
        secret_text.trim().parse::<VerifierKey>().unwrap_err(),
        secret_text.trim().parse::<Hash>().unwrap_err(),
        format!("log {}quorum none\n", *secret_text).parse::<Policy>().unwrap_err(),
        SigningKey::from_secret_text(&secret_text.replace("alice", "bob")).unwrap_err(),
    ];
    for error in errors {
        let output = format!("{key:?} {error} {error:?}");
        assert!(!output.contains(&secret[..12]), "{output}");
    }
}
