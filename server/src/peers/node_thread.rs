//! The thread that runs the gossip [`Node`]. It reads and writes the disk, and never waits for a socket.

use std::{
    collections::HashMap,
    io, mem,
    sync::{Arc, atomic::Ordering},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use counterfoil_gossip::{Event, LinkId, Message, Node, Transport};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{
    context::PeerContext,
    dial,
    handle::{GossipHandle, GossipInput},
    outbox::Outbox,
};

const TICK_INTERVAL: Duration = Duration::from_millis(50);

/// Spawns the gossip thread, its ticker, and the task that dials peers until `stopped` is cancelled.
pub fn start_gossip(
    context: PeerContext,
    inputs: mpsc::Receiver<GossipInput>,
    stopped: &CancellationToken,
) -> io::Result<JoinHandle<()>> {
    tokio::spawn(send_ticks(context.gossip.clone()));
    tokio::spawn(stopped.clone().run_until_cancelled_owned(dial::maintain_links(context.clone())));
    thread::Builder::new().name("gossip".into()).spawn(move || NodeRunner::new(&context).run(inputs))
}

async fn send_ticks(gossip: Arc<GossipHandle>) {
    while gossip.send_input(Event::Tick.into()).await.is_ok() {
        tokio::time::sleep(TICK_INTERVAL).await;
    }
}

/// The node's transport: the outbox of each open link.
struct LinkTransport<'a> {
    outboxes: HashMap<LinkId, Outbox>,
    context: &'a PeerContext,
}

impl Transport for LinkTransport<'_> {
    fn send(&mut self, link: LinkId, message: &Message) {
        if self.context.gossip.is_isolated() {
            return;
        }
        let Some(outbox) = self.outboxes.get(&link) else { return };
        let queued_bytes = outbox.try_send(message).unwrap_or(0);
        self.context.sent_bytes.inc_by(queued_bytes as u64);
    }

    fn close(&mut self, link: LinkId) {
        self.outboxes.remove(&link);
    }
}

/// The state of the gossip thread.
struct NodeRunner<'a> {
    node: Node,
    transport: LinkTransport<'a>,
    gossip: &'a GossipHandle,
    started_at: Instant,
    was_isolated: bool,
}

impl<'a> NodeRunner<'a> {
    fn new(context: &'a PeerContext) -> Self {
        Self {
            started_at: Instant::now(),
            node: Node::new(context.replica.clone()),
            transport: LinkTransport { outboxes: HashMap::new(), context },
            gossip: &context.gossip,
            was_isolated: false,
        }
    }

    fn run(mut self, mut inputs: mpsc::Receiver<GossipInput>) {
        while let Some(input) = inputs.blocking_recv() {
            match input {
                GossipInput::Event { event, reservation } => {
                    self.handle_event(event);
                    drop(reservation);
                }
                GossipInput::LinkOpened { link, public_key, is_outbound, outbox } => {
                    self.transport.outboxes.insert(link, outbox);
                    self.handle_event(Event::Connected { link, public_key, is_outbound });
                }
                GossipInput::Stop => return,
            }
        }
    }

    /// Passes `event` to the node, then publishes the node's state and wakes the tasks that wait for it.
    fn handle_event(&mut self, event: Event) {
        self.gossip.is_wakeup_pending.store(false, Ordering::SeqCst);
        self.close_links_after_isolation();
        let is_tick = matches!(event, Event::Tick);
        if let Event::Closed { link } = event {
            self.transport.close(link);
        }
        let is_link_already_closed =
            matches!(event, Event::Connected { link, .. } if !self.transport.outboxes.contains_key(&link));
        if !is_link_already_closed {
            self.node.handle_event(self.started_at.elapsed(), event, &mut self.transport);
        }

        if is_tick {
            *self.gossip.status.lock() = self.node.get_status();
        }
        if self.node.is_ready() {
            self.gossip.ready.cancel();
        }
        self.gossip.has_links.store(!self.transport.outboxes.is_empty(), Ordering::SeqCst);
        self.gossip.progress.send_replace(());
    }

    /// Closes every link when a simulated partition ends, because each may have lost messages, including its `Hello`.
    fn close_links_after_isolation(&mut self) {
        let is_isolated = self.gossip.is_isolated();
        if self.was_isolated && !is_isolated {
            for link in mem::take(&mut self.transport.outboxes).into_keys() {
                self.node.handle_event(self.started_at.elapsed(), Event::Closed { link }, &mut self.transport);
            }
        }
        self.was_isolated = is_isolated;
    }
}
