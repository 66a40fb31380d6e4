//! The channel and flags through which tasks communicate with the gossip thread.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use counterfoil_gossip::{Event, GossipStatus, LinkId};
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch},
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{error::LinkError, outbox::Outbox};

const INPUT_QUEUE_CAPACITY: usize = 4096;
/// The maximum number of inbound links whose peer is not yet known to be a member.
pub const MAX_UNAUTHENTICATED_LINKS: usize = 256;

/// An item in the gossip thread's queue.
pub enum GossipInput {
    /// `reservation` holds a received message's share of its link's inbound capacity until the event is handled.
    Event { event: Event, reservation: Option<OwnedSemaphorePermit> },
    /// A link has completed its TLS handshake.
    LinkOpened { link: LinkId, public_key: Vec<u8>, is_outbound: bool, outbox: Outbox },
    /// The thread must exit.
    Stop,
}

impl From<Event> for GossipInput {
    fn from(event: Event) -> Self {
        Self::Event { event, reservation: None }
    }
}

/// A shared handle to the gossip thread.
pub struct GossipHandle {
    input_sender: mpsc::Sender<GossipInput>,
    last_link_id: AtomicU64,
    is_isolated: AtomicBool,
    /// Signalled after each event that the thread handles.
    pub(super) progress: watch::Sender<()>,
    /// Set when an [`Event::Appended`] is queued, and cleared by any event, so that notifications coalesce.
    pub(super) is_wakeup_pending: AtomicBool,
    pub(super) has_links: AtomicBool,
    /// Cancelled once the node has synced with its peers, so that the replica may write.
    pub(super) ready: CancellationToken,
    pub(super) unauthenticated_link_permits: Arc<Semaphore>,
    /// The node's status at its last tick.
    pub status: Mutex<GossipStatus>,
}

impl GossipHandle {
    /// Creates a handle, and the receiver to pass to [`start_gossip`](super::start_gossip).
    pub fn new() -> (Arc<Self>, mpsc::Receiver<GossipInput>) {
        let (input_sender, input_receiver) = mpsc::channel(INPUT_QUEUE_CAPACITY);
        let handle = Self {
            input_sender,
            last_link_id: AtomicU64::new(0),
            is_isolated: AtomicBool::new(false),
            progress: watch::Sender::new(()),
            is_wakeup_pending: AtomicBool::new(false),
            has_links: AtomicBool::new(false),
            ready: CancellationToken::new(),
            unauthenticated_link_permits: Semaphore::new(MAX_UNAUTHENTICATED_LINKS).into(),
            status: Mutex::default(),
        };
        (Arc::new(handle), input_receiver)
    }

    /// Notifies the thread that an own feed has grown. With no link and no waiter, that is left to the next tick.
    pub fn notify_appended(&self) {
        if self.has_links.load(Ordering::Relaxed) || self.progress.receiver_count() > 0 {
            self.wake_thread();
        }
    }

    fn wake_thread(&self) {
        let was_pending = self.is_wakeup_pending.swap(true, Ordering::SeqCst);
        if !was_pending {
            // If the queue is full, the thread is awake already.
            let _ = self.input_sender.try_send(Event::Appended.into());
        }
    }

    /// Waits until `condition`, which depends on entries or cosignatures, is true. Returns false after `timeout`.
    pub async fn wait_until(&self, timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
        if condition() {
            return true;
        }
        let mut progress = self.progress.subscribe();
        // `notify_appended` may have skipped its wakeup before this subscription.
        self.wake_thread();
        let deadline = Instant::now() + timeout;
        while !condition() {
            if timeout_at(deadline, progress.changed()).await.is_err() {
                return false;
            }
        }
        true
    }

    /// Waits until the node has synced with its peers. A replica restored from a backup would fork its feed if it
    /// wrote earlier.
    pub async fn wait_until_ready(&self) {
        self.ready.cancelled().await;
    }

    /// Returns true if at least one link is open.
    pub fn has_links(&self) -> bool {
        self.has_links.load(Ordering::SeqCst)
    }

    /// Returns true while a network partition is simulated.
    pub fn is_isolated(&self) -> bool {
        self.is_isolated.load(Ordering::SeqCst)
    }

    /// Starts or ends a simulated network partition.
    pub fn set_isolated(&self, is_isolated: bool) {
        self.is_isolated.store(is_isolated, Ordering::SeqCst);
    }

    /// Asks the thread to exit after the inputs that are already queued.
    pub async fn stop(&self) {
        let _ = self.send_input(GossipInput::Stop).await;
    }

    /// Queues `input`, waiting while the queue is full. Fails once the thread has exited.
    pub(super) async fn send_input(&self, input: GossipInput) -> Result<(), LinkError> {
        self.input_sender.send(input).await.map_err(|_| LinkError::ShuttingDown)
    }

    /// Returns a new link id. Ids start at 1, because the shard service uses 0 for the local replica.
    pub(super) fn allocate_link_id(&self) -> LinkId {
        self.last_link_id.fetch_add(1, Ordering::Relaxed) + 1
    }
}
