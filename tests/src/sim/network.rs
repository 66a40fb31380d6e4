//! Simulated links between machines. Like TCP, a link preserves order. Like the server's links, it may drop messages,
//! and it closes after an idle timeout.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use counterfoil_gossip::{Event, LinkId, Message};
use counterfoil_verify::VerifierKey;
use rand::RngExt;

use super::{ScheduledEvent, Simulation};

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// The size of the length prefix that precedes each message.
const FRAME_HEADER_BYTES: u64 = 4;

/// The network's parameters, faults and open links.
pub struct Network {
    pub latency: Duration,
    /// The maximum random delay that is added to `latency`.
    pub jitter: Duration,
    pub bytes_per_second: u64,
    /// The probability that a message is dropped.
    pub loss_rate: f64,
    /// Pairs `(sender, receiver)` for which all traffic is dropped.
    pub blocked_routes: BTreeSet<(usize, usize)>,
    /// Pairs `(dialer, target)` for which dialing fails. Links that `target` dials still work.
    pub blocked_dials: BTreeSet<(usize, usize)>,
    /// The open ends of links, by machine index and link.
    endpoints: BTreeMap<(usize, LinkId), Endpoint>,
    last_link_id: LinkId,
    /// The links that [`Simulation::exchange_messages`] opened.
    external_links: BTreeSet<LinkId>,
}

/// One machine's end of a link.
struct Endpoint {
    peer_index: usize,
    is_outbound: bool,
    last_received_at: Duration,
    /// The arrival time of the last message sent from this end.
    busy_until: Duration,
}

/// The number of bytes that one machine has sent.
#[derive(Debug, Clone, Copy, Default)]
pub struct Traffic {
    pub bytes: u64,
    /// The part of `bytes` that was in [`Message::Entries`].
    pub entry_bytes: u64,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            latency: Duration::from_millis(1),
            jitter: Duration::ZERO,
            bytes_per_second: 125_000_000,
            loss_rate: 0.0,
            blocked_routes: BTreeSet::new(),
            blocked_dials: BTreeSet::new(),
            endpoints: BTreeMap::new(),
            last_link_id: 0,
            external_links: BTreeSet::new(),
        }
    }
}

impl Network {
    /// Blocks both directions between each machine in `first_group` and each machine in `second_group`.
    pub fn partition(&mut self, first_group: &[usize], second_group: &[usize]) {
        for &first in first_group {
            for &second in second_group {
                self.blocked_routes.extend([(first, second), (second, first)]);
            }
        }
    }

    /// Removes loss, jitter and all blocks. Latency and bandwidth do not change.
    pub fn clear_faults(&mut self) {
        self.loss_rate = 0.0;
        self.jitter = Duration::ZERO;
        self.blocked_routes.clear();
        self.blocked_dials.clear();
    }

    pub(super) fn is_external_link(&self, link: LinkId) -> bool {
        self.external_links.contains(&link)
    }

    /// Returns the links that are open on machine `index`.
    pub(super) fn list_links(&self, index: usize) -> Vec<LinkId> {
        self.iter_endpoints(index).map(|(link, _)| link).collect()
    }

    /// Returns whether either end of any link of machine `index` is open.
    pub(super) fn has_open_link(&self, index: usize) -> bool {
        self.endpoints.iter().any(|((owner_index, _), endpoint)| *owner_index == index || endpoint.peer_index == index)
    }

    /// Removes the endpoints of machine `index` without notifying its peers.
    pub(super) fn drop_links(&mut self, index: usize) {
        self.endpoints.retain(|(owner_index, _), _| *owner_index != index);
    }

    fn iter_endpoints(&self, index: usize) -> impl Iterator<Item = (LinkId, &Endpoint)> {
        self.endpoints.range((index, 0)..(index + 1, 0)).map(|((_, link), endpoint)| (*link, endpoint))
    }

    fn allocate_link_id(&mut self) -> LinkId {
        self.last_link_id += 1;
        self.last_link_id
    }

    /// Returns whether a dial would succeed. As in the server, there is at most one outbound link per target.
    fn can_dial(&self, dialer_index: usize, target_index: usize) -> bool {
        let is_blocked = self.blocked_dials.contains(&(dialer_index, target_index))
            || self.blocked_routes.contains(&(dialer_index, target_index))
            || self.blocked_routes.contains(&(target_index, dialer_index));
        let has_outbound_link = self
            .iter_endpoints(dialer_index)
            .any(|(_, endpoint)| endpoint.is_outbound && endpoint.peer_index == target_index);
        dialer_index != target_index && !is_blocked && !has_outbound_link
    }
}

fn decode_message(bytes: &[u8]) -> Message {
    Message::decode(bytes).expect("an encoded message should decode")
}

impl Simulation {
    /// Opens a link to machine `index` authenticated as `key`, sends `messages`, closes the link, and returns the
    /// responses. Every message is encoded and decoded, as on a real link.
    pub fn exchange_messages(&mut self, index: usize, key: &VerifierKey, messages: &[Message]) -> Vec<Message> {
        let link = self.network.allocate_link_id();
        self.network.external_links.insert(link);
        let connected = Event::Connected { link, public_key: key.public_bytes().into(), is_outbound: false };
        let mut responses = self.dispatch_event(index, connected);
        for message in messages {
            let message = decode_message(&message.encode());
            responses.extend(self.dispatch_event(index, Event::Received { link, message }));
        }
        responses.extend(self.dispatch_event(index, Event::Closed { link }));
        responses.iter().map(|response| decode_message(&response.encode())).collect()
    }

    /// Opens a link between two machines, if the target is running and the network allows it.
    pub(super) fn dial_machine(&mut self, dialer_index: usize, target_index: usize) {
        if !self.network.can_dial(dialer_index, target_index) || !self.machines[target_index].is_running() {
            return;
        }
        let link = self.network.allocate_link_id();
        let now = self.now();
        let sides = [(dialer_index, target_index, true), (target_index, dialer_index, false)];
        for (index, peer_index, is_outbound) in sides {
            let endpoint = Endpoint { peer_index, is_outbound, last_received_at: now, busy_until: now };
            self.network.endpoints.insert((index, link), endpoint);
        }
        for (index, peer_index, is_outbound) in sides {
            let public_key = self.replica(peer_index).public_key().public_bytes().into();
            self.dispatch_event(index, Event::Connected { link, public_key, is_outbound });
        }
    }

    /// Sends `message` from machine `index`, after applying the machine's Byzantine faults.
    pub(super) fn send_message(&mut self, index: usize, link: LinkId, message: Message) {
        if !self.machines[index].is_excluded {
            self.history.record_cosignatures(&message);
        }
        if self.machines[index].byzantine_faults.is_empty() {
            self.transmit_message(index, link, Some(&message), Duration::ZERO);
            return;
        }
        if let Some((message, delay)) = self.apply_byzantine_fault(index, message) {
            self.transmit_message(index, link, Some(&message), delay);
        }
    }

    /// Schedules the delivery of `message`, or of the link's close if it is `None`, unless the network drops it. Later
    /// messages may overtake one that has a nonzero `delay`.
    pub(super) fn transmit_message(&mut self, index: usize, link: LinkId, message: Option<&Message>, delay: Duration) {
        let now = self.now();
        let network = &mut self.network;
        let Some(endpoint) = network.endpoints.get_mut(&(index, link)) else { return };
        let bytes = message.map(Message::encode);
        let frame_bytes = bytes.as_ref().map_or(0, |bytes| bytes.len() as u64 + FRAME_HEADER_BYTES);
        let traffic = &mut self.machines[index].sent_traffic;
        traffic.bytes += frame_bytes;
        if matches!(message, Some(Message::Entries { .. })) {
            traffic.entry_bytes += frame_bytes;
        }

        if network.blocked_routes.contains(&(index, endpoint.peer_index)) {
            return;
        }
        let is_lost = message.is_some() && self.rng.random_bool(network.loss_rate);
        if is_lost {
            return;
        }
        let jitter = Duration::from_micros(self.rng.random_range(0..=network.jitter.as_micros() as u64));
        let transfer_time = Duration::from_micros(frame_bytes * 1_000_000 / network.bytes_per_second);
        endpoint.busy_until = endpoint.busy_until.max(now + network.latency + jitter) + transfer_time;
        let arrival_time = endpoint.busy_until + delay;
        let delivery = ScheduledEvent::Delivery { index: endpoint.peer_index, link, bytes };
        self.schedule_event(arrival_time, delivery);
    }

    /// Closes `link` on machine `index`, and notifies the peer.
    pub(super) fn close_link(&mut self, index: usize, link: LinkId) {
        self.transmit_message(index, link, None, Duration::ZERO);
        self.network.endpoints.remove(&(index, link));
    }

    /// Delivers the encoded message `bytes`, or the link's close if it is `None`, to machine `index`.
    pub(super) fn deliver_message(&mut self, index: usize, link: LinkId, bytes: Option<Vec<u8>>) {
        let now = self.now();
        let Some(endpoint) = self.network.endpoints.get_mut(&(index, link)) else { return };
        endpoint.last_received_at = now;
        let event = match bytes {
            Some(bytes) => Event::Received { link, message: decode_message(&bytes) },
            None => {
                self.network.endpoints.remove(&(index, link));
                Event::Closed { link }
            }
        };
        self.dispatch_event(index, event);
    }

    /// Closes the links on which machine `index` has received nothing for [`IDLE_TIMEOUT`].
    pub(super) fn close_idle_links(&mut self, index: usize) {
        let now = self.now();
        let idle_links: Vec<_> = self
            .network
            .iter_endpoints(index)
            .filter(|(_, endpoint)| now > endpoint.last_received_at + IDLE_TIMEOUT)
            .map(|(link, _)| link)
            .collect();
        for link in idle_links {
            self.close_link(index, link);
            self.dispatch_event(index, Event::Closed { link });
        }
    }
}
