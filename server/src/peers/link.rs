//! The task that reads and writes the frames of one link.

use std::{convert::Infallible, sync::Arc};

use counterfoil_gossip::{Event, LinkId, MAX_FIRST_MESSAGE_BYTES, MAX_MESSAGE_BYTES, Message};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::timeout,
};

use super::{
    context::PeerContext,
    error::LinkError,
    frame::{LINK_TIMEOUT, read_frame},
    handle::{GossipInput, MAX_UNAUTHENTICATED_LINKS},
    handshake::{self, Direction},
    outbox::{Outbox, QueuedFrame, WeakOutbox},
};
use crate::problem::Problem;

/// The bytes of one link's messages that may wait for the gossip thread.
const INBOUND_CAPACITY_BYTES: usize = MAX_MESSAGE_BYTES;
/// Every received message reserves at least this many bytes, which bounds their number as well as their size.
const MIN_RESERVED_BYTES: usize = INBOUND_CAPACITY_BYTES / 32;

/// Spawns the task of an inbound link, which starts once `upgrade` has completed.
pub fn accept_link(context: PeerContext, upgrade: OnUpgrade) -> Result<(), Problem> {
    let Ok(permit) = context.gossip.unauthenticated_link_permits.clone().try_acquire_owned() else {
        return Err(Problem::overloaded(format_args!("{MAX_UNAUTHENTICATED_LINKS} links are already being opened")));
    };
    tokio::spawn(async move {
        let stream = timeout(LINK_TIMEOUT, upgrade).await?.map_err(LinkError::Upgrade)?;
        run_link(&context, TokioIo::new(stream), Direction::Inbound, Some(permit)).await
    });
    Ok(())
}

/// Runs a link until either side closes it. `unauthenticated_permit` is released once the peer is known to be a member.
pub async fn run_link(
    context: &PeerContext,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    direction: Direction,
    unauthenticated_permit: Option<OwnedSemaphorePermit>,
) -> Result<(), LinkError> {
    let (stream, public_key) =
        timeout(LINK_TIMEOUT, handshake::secure_stream(stream, &context.replica.signing_key(), direction)).await??;
    let (read_half, write_half) = tokio::io::split(stream);
    let link = context.gossip.allocate_link_id();
    let (outbox, queued_frames) = Outbox::new();
    let weak_outbox = outbox.downgrade();
    let is_outbound = direction == Direction::Outbound;
    let opened = GossipInput::LinkOpened { link, public_key: public_key.clone(), is_outbound, outbox };
    context.gossip.send_input(opened).await?;

    let inbound_capacity = Semaphore::new(INBOUND_CAPACITY_BYTES).into();
    let mut reader = LinkReader { context, link, stream: read_half, inbound_capacity };
    let read_messages = async {
        reader.wait_for_membership(&public_key).await?;
        drop(unauthenticated_permit);
        register_shard_link(context, link, public_key, weak_outbox);
        reader.dispatch_member_messages().await
    };
    let result = tokio::select! {
        Err(error) = read_messages => Err(error),
        result = write_frames(write_half, queued_frames) => result,
    };
    context.shard_service.remove_link(link);
    context.gossip.send_input(Event::Closed { link }.into()).await?;
    result
}

/// Lets the shard service send on `link`. It gets a weak handle, so that gossip alone decides when the link closes.
fn register_shard_link(context: &PeerContext, link: LinkId, public_key: Vec<u8>, weak_outbox: WeakOutbox) {
    let gossip = context.gossip.clone();
    context.shard_service.add_link(link, public_key, move |payload| {
        // In a simulated partition, the message is lost without an error.
        if gossip.is_isolated() {
            return true;
        }
        let Some(outbox) = weak_outbox.upgrade() else { return false };
        outbox.try_send(&Message::Shard(payload)).is_some()
    });
}

/// Writes frames until the link's [`Outbox`] is dropped, then shuts the stream down.
async fn write_frames(
    mut stream: impl AsyncWrite + Unpin,
    mut queued_frames: mpsc::UnboundedReceiver<QueuedFrame>,
) -> Result<(), LinkError> {
    while let Some(frame) = queued_frames.recv().await {
        stream.write_all(&frame.bytes).await?;
        if queued_frames.is_empty() {
            stream.flush().await?;
        }
    }
    timeout(LINK_TIMEOUT, stream.shutdown()).await??;
    Ok(())
}

/// The receiving end of a link.
struct LinkReader<'a, S> {
    context: &'a PeerContext,
    link: LinkId,
    stream: S,
    /// One permit for each byte that may wait for the gossip thread.
    inbound_capacity: Arc<Semaphore>,
}

impl<S: AsyncRead + Unpin> LinkReader<'_, S> {
    /// Passes small messages to gossip, one at a time, until the roster has a member with `public_key`.
    async fn wait_for_membership(&mut self, public_key: &[u8]) -> Result<(), LinkError> {
        loop {
            let (message, length) = self.read_message(MAX_FIRST_MESSAGE_BYTES).await?;
            self.send_to_gossip(message, length).await?;
            // The whole capacity is free once the node has handled the message, which may have extended the roster.
            let _capacity = self.reserve_capacity(INBOUND_CAPACITY_BYTES).await?;
            if self.context.replica.store().metadata().roster.get_member(public_key).is_some() {
                return Ok(());
            }
        }
    }

    /// Dispatches a member's messages until the link fails.
    async fn dispatch_member_messages(&mut self) -> Result<Infallible, LinkError> {
        loop {
            let (message, length) = self.read_message(MAX_MESSAGE_BYTES).await?;
            match message {
                // Shard messages bypass the gossip thread, which may be waiting for the disk.
                Message::Shard(payload) => self.context.shard_service.handle_peer_message(self.link, &payload),
                message => self.send_to_gossip(message, length).await?,
            }
        }
    }

    /// Returns the next message and its length. Messages that arrive during a simulated partition are dropped.
    async fn read_message(&mut self, max_length: usize) -> Result<(Message, usize), LinkError> {
        loop {
            let frame = read_frame(&mut self.stream, max_length).await?;
            if !self.context.gossip.is_isolated() {
                return Ok(frame);
            }
        }
    }

    async fn send_to_gossip(&mut self, message: Message, length: usize) -> Result<(), LinkError> {
        let reservation = self.reserve_capacity(length.max(MIN_RESERVED_BYTES)).await?;
        let event = Event::Received { link: self.link, message };
        self.context.gossip.send_input(GossipInput::Event { event, reservation: Some(reservation) }).await
    }

    async fn reserve_capacity(&mut self, byte_count: usize) -> Result<OwnedSemaphorePermit, LinkError> {
        self.inbound_capacity.clone().acquire_many_owned(byte_count as u32).await.map_err(|_| LinkError::ShuttingDown)
    }
}
