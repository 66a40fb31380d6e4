//! The table of unexpired capabilities, which ensures that each is redeemed at most once.

use std::collections::BTreeMap;

use counterfoil_verify::{Hash, leaf::Time};
use serde::{Deserialize, Serialize};

/// The reason why [`GrantTable::redeem_grant`] failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GrantError {
    Expired,
    /// The table has no capability with the given id and expiry time.
    Unknown,
    Spent,
}

/// The capabilities that have not expired. The table's clock is monotonic, so an evicted capability stays expired.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GrantTable {
    #[serde(rename = "clock")]
    clock_millis: u64,
    /// Whether each capability is spent, by expiry time in milliseconds and id.
    #[serde(rename = "live")]
    spent_flags: BTreeMap<(u64, Hash), bool>,
}

impl GrantTable {
    /// The shard clock: the latest time passed to [`Self::advance_clock`].
    pub fn clock(&self) -> Time {
        Time(self.clock_millis)
    }

    /// The number of unexpired capabilities, including spent ones.
    pub fn live_count(&self) -> usize {
        self.spent_flags.len()
    }

    /// The earliest expiry time in the table.
    pub fn next_expiry(&self) -> Option<Time> {
        self.spent_flags.first_key_value().map(|((expires, _), _)| Time(*expires))
    }

    /// Advances the clock to `now` if that is later, and evicts the expired capabilities.
    pub fn advance_clock(&mut self, now: Time) {
        self.clock_millis = self.clock_millis.max(now.0);
        while self.next_expiry().is_some_and(|expires| expires <= self.clock()) {
            self.spent_flags.pop_first();
        }
    }

    /// Adds an unspent capability. Does nothing if the capability is already in the table.
    pub fn insert_grant(&mut self, id: Hash, expires: Time) {
        self.spent_flags.entry((expires.0, id)).or_insert(false);
    }

    /// Marks a capability as spent. On error, the table is unchanged.
    pub fn redeem_grant(&mut self, id: Hash, expires: Time, now: Time) -> Result<(), GrantError> {
        if expires <= now.max(self.clock()) {
            return Err(GrantError::Expired);
        }
        let is_spent = self.spent_flags.get_mut(&(expires.0, id)).ok_or(GrantError::Unknown)?;
        if *is_spent {
            return Err(GrantError::Spent);
        }
        *is_spent = true;
        Ok(())
    }

    /// Removes every capability, so that none can be redeemed.
    pub fn clear_grants(&mut self) {
        self.spent_flags.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: Hash = Hash([1; 32]);
    const EXPIRES: Time = Time(10);

    #[test]
    fn grant_is_redeemed_once_even_if_inserted_again() {
        let mut table = GrantTable::default();
        assert_eq!(table.redeem_grant(ID, EXPIRES, Time(0)), Err(GrantError::Unknown));
        table.insert_grant(ID, EXPIRES);
        assert_eq!(table.redeem_grant(ID, EXPIRES, Time(9)), Ok(()));
        table.insert_grant(ID, EXPIRES);
        assert_eq!(table.redeem_grant(ID, EXPIRES, Time(9)), Err(GrantError::Spent));
    }

    #[test]
    fn evicted_grant_stays_expired_when_time_goes_back() {
        let mut table = GrantTable::default();
        table.insert_grant(ID, EXPIRES);
        table.advance_clock(EXPIRES);
        table.advance_clock(Time(0));
        assert_eq!(table.live_count(), 0);
        assert_eq!(table.redeem_grant(ID, EXPIRES, Time(0)), Err(GrantError::Expired));
    }
}
