//! A bundle proves that each of its receipts was logged and matches its query.

use counterfoil_verify::{
    Error, Hash, Policy, Result,
    bundle::{self, BundleHeader, BundleMatch, BundleTrailer, VerifiedBundle},
    error::BundleError,
    leaf::Time,
    proof::ProofExtra,
    receipt,
};

use crate::{
    assert_fails,
    fixture::{Cluster, Replica},
    queries::build_query,
};

/// A bundle with one match, and a policy that trusts it.
struct BundleFixture {
    policy: Policy,
    header: BundleHeader,
    matches: Vec<BundleMatch>,
    trailer: BundleTrailer,
}

impl BundleFixture {
    fn new() -> Self {
        let writer = Replica::new("a");
        let cluster = Cluster::new("owner", &[&writer]);
        let proof = cluster.build_proof(&writer, &[&writer]);
        let ProofExtra { leaf, salt, records, body } = ProofExtra::from_proof(&proof).unwrap();
        let body = body.unwrap();
        let header = BundleHeader {
            format: bundle::FORMAT.into(),
            at: Time(0),
            query: build_query(&[("where", "action=refund")]).unwrap(),
            anchor: None,
            checkpoints: vec![proof.checkpoint.clone()],
            records,
        };
        let matches = vec![BundleMatch {
            id: receipt::id(body).unwrap(),
            receipt: String::from_utf8_lossy(body).into(),
            leaf: String::from_utf8_lossy(leaf).into(),
            salt,
            checkpoint: 0,
            index: proof.index,
            path: proof.path.clone(),
        }];
        Self { policy: cluster.build_policy(), header, matches, trailer: BundleTrailer { receipts: 1 } }
    }
}

fn verify_edited(edit: impl FnOnce(&mut BundleFixture)) -> Result<VerifiedBundle> {
    let mut fixture = BundleFixture::new();
    edit(&mut fixture);
    let mut verifier = fixture.policy.begin_bundle(&fixture.header)?;
    for line in &fixture.matches {
        verifier.verify_match(line)?;
    }
    verifier.finish(&fixture.trailer)
}

#[test]
fn unaltered_bundle_proves_its_receipt() {
    assert_eq!(Vec::from_iter(verify_edited(|_| {}).unwrap().ids), [BundleFixture::new().matches[0].id]);
}

#[test]
fn each_alteration_of_a_bundle_fails_its_own_check() {
    assert_fails!(
        verify_edited(|bundle| bundle.header.checkpoints.clear()),
        Error::BadBundle(BundleError::NoCheckpoints)
    );
    assert_fails!(
        verify_edited(|bundle| bundle.matches[0].checkpoint = 1),
        Error::BadBundle(BundleError::UnknownCheckpoint(_))
    );
    assert_fails!(verify_edited(|bundle| bundle.matches[0].index = 0), Error::NotIncluded(_));
    assert_fails!(verify_edited(|bundle| bundle.matches[0].receipt = "{}".into()), Error::AlteredBody);
    assert_fails!(
        verify_edited(|bundle| bundle.matches[0].id = Hash::default()),
        Error::BadBundle(BundleError::IdMismatch(_))
    );
    assert_fails!(
        verify_edited(|bundle| bundle.matches.extend_from_within(..)),
        Error::BadBundle(BundleError::DuplicateReceipt(_))
    );
    assert_fails!(
        verify_edited(|bundle| bundle.matches.clear()),
        Error::BadBundle(BundleError::WrongCount { expected: 1, actual: 0 })
    );
    for filter in [("where", "action=charge"), ("writer", "other")] {
        let query = build_query(&[filter]).unwrap();
        assert_fails!(verify_edited(|bundle| bundle.header.query = query), Error::BadBundle(BundleError::NotAMatch(_)));
    }
}
