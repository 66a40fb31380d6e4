//! Joining a cluster with an invite.

use std::io;

use counterfoil_gossip::{MAX_MESSAGE_BYTES, Message};
use counterfoil_log::{Invitation, ReplicaOptions, disk::Dir};
use counterfoil_verify::{SigningKey, VerifierKey, record::Record};
use tokio::{io::AsyncWriteExt, time::timeout};

use super::{
    dial::connect_to_peer,
    error::LinkError,
    frame::{LINK_TIMEOUT, encode_frame, read_frame},
    handshake::{self, Direction},
};
use crate::error::StartError;

/// Asks the issuer of `invitation` for admission, and initializes `directory` as the new member's data directory.
pub async fn join_cluster(
    invitation: &Invitation,
    directory: &Dir,
    options: &ReplicaOptions,
) -> Result<(), StartError> {
    let issuer = invitation.get_issuer()?;
    let (replica_key, request) = invitation.create_join_request(directory, options)?;
    let url = invitation.url.clone();
    match send_join_request(&url, issuer, &replica_key, request).await {
        Ok(Message::JoinAccepted(records)) => {
            Ok(invitation.complete_join(directory, replica_key.verifier(), records)?)
        }
        Ok(Message::Rejected { reason, .. }) => Err(StartError::InviteRejected { url, reason }),
        Ok(_) => Err(StartError::UnexpectedJoinResponse { url }),
        Err(error) => Err(StartError::Unreachable { url, source: io::Error::other(error) }),
    }
}

/// Sends `request` to the replica at `url`, if its key is `issuer`, and returns its response.
async fn send_join_request(
    url: &str,
    issuer: &VerifierKey,
    replica_key: &SigningKey,
    request: Record,
) -> Result<Message, LinkError> {
    let stream = connect_to_peer(url).await?;
    let (mut stream, peer_key) =
        timeout(LINK_TIMEOUT, handshake::secure_stream(stream, replica_key, Direction::Outbound)).await??;
    if peer_key != issuer.public_bytes() {
        return Err(LinkError::WrongIssuer { issuer_name: issuer.name().into() });
    }
    stream.write_all(&encode_frame(&Message::Join(request))).await?;
    stream.flush().await?;
    let _hello = read_frame(&mut stream, MAX_MESSAGE_BYTES).await?;
    let (response, _) = read_frame(&mut stream, MAX_MESSAGE_BYTES).await?;
    Ok(response)
}
