//! Whole feeds: their checkpoints, entries and tiles. The results are raw material for an audit, and are unverified.

use bytes::Bytes;
use counterfoil_api::CheckpointsResponse;
use counterfoil_verify::{Hash, Head, fork::Fork};

use crate::{Client, ErrorKind, Result, transport::Request};

impl Client {
    /// Returns the checkpoint of every feed and branch.
    pub async fn get_checkpoints(&self) -> Result<CheckpointsResponse> {
        self.transport.fetch_json(Request::get("/v1/feeds")).await
    }

    /// Returns an encoded chunk of a feed: its entries from `start_index` to the next signed head.
    ///
    /// `target` is a later head of the feed, which selects the branch if the feed has forked.
    pub async fn get_feed_chunk(&self, origin: &str, start_index: u64, target: &Head) -> Result<Bytes> {
        let request = Request::get(format!("/v1/feeds/{}/entries", Hash::digest(origin)))
            .with_parameter("from", start_index)
            .with_parameter("size", target.size)
            .with_parameter("root", target.root);
        Ok(self.transport.fetch(request).await?.body)
    }

    /// Returns the evidence that a feed has forked.
    pub async fn get_fork_evidence(&self, origin: &str) -> Result<Fork> {
        self.transport.fetch_json(Request::get(format!("/v1/feeds/{}/fork", Hash::digest(origin)))).await
    }

    /// Returns a C2SP tlog-tiles file of a replica's feed, or `None` if it is missing.
    ///
    /// `path` is `checkpoint`, or a tile's path such as `tile/0/000`.
    pub async fn get_feed_file(&self, origin: &str, path: &str) -> Result<Option<Bytes>> {
        self.get_file(&format!("feeds/{}/{path}", Hash::digest(origin))).await
    }

    /// Returns the file at `path` under the client's URL, or `None` if it is missing.
    ///
    /// The URL may be that of any tiled log or static site.
    pub async fn get_file(&self, path: &str) -> Result<Option<Bytes>> {
        match self.transport.fetch(Request::get(format!("/{path}"))).await {
            Ok(response) => Ok(Some(response.body)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Returns true if the client's URL has the form under which a replica serves one feed's tiles.
    pub fn is_feed_url(&self) -> bool {
        self.url().contains("/feeds/")
    }
}
