//! The system clock.

use counterfoil_verify::leaf::Time;

/// Returns the system time, or the Unix epoch if the clock is set earlier.
pub fn now() -> Time {
    Time(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
}
