//! Keeps requests within a service's rate limits.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

const LONGEST_WAIT: Duration = Duration::from_hours(24);

/// When it is next free, and the line of those that wait for it.
type Limit = (Instant, Rc<Mutex<()>>);

#[derive(Default)]
pub struct Pace(RefCell<HashMap<String, Limit>>);

impl Pace {
    /// Waits its turn, and keeps the next one back for `gap`.
    pub async fn take(&self, limit: &str, gap: Duration) {
        let line = self.with(limit, |(_, line)| line.clone());
        let _first = line.lock().await;
        while let free = self.with(limit, |(free, _)| *free)
            && free > Instant::now()
        {
            tokio::time::sleep_until(free).await;
        }
        self.hold(limit, gap.as_secs_f64());
    }

    pub fn hold(&self, limit: &str, seconds: f64) {
        let until =
            Instant::now() + Duration::try_from_secs_f64(seconds).unwrap_or_default().min(LONGEST_WAIT);
        self.with(limit, |(free, _)| *free = until.max(*free));
    }

    fn with<T>(&self, limit: &str, use_it: impl FnOnce(&mut Limit) -> T) -> T {
        use_it(
            self.0.borrow_mut().entry(limit.into()).or_insert_with(|| (Instant::now(), Default::default())),
        )
    }
}
