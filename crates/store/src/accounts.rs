//! The counts that concurrent processes share: money, tokens, and uses of secrets.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use rusqlite::params;

use crate::{Session, Store};

#[derive(Debug, Clone, Copy, Default, PartialEq, serde::Serialize)]
pub struct Spending {
    pub tokens: i64,
    pub cost: f64,
}

pub struct DailySpending {
    pub agent: String,
    /// As in 2027-03-01.
    pub day: String,
    pub spent: Spending,
}

impl std::ops::AddAssign for Spending {
    fn add_assign(&mut self, more: Self) {
        (self.tokens, self.cost) = (self.tokens + more.tokens, self.cost + more.cost);
    }
}

impl Store {
    /// The accounts `agent NAME DAY`, from the day `first` on.
    pub fn daily_spending(&self, first: &str) -> Result<Vec<DailySpending>> {
        let sql = "SELECT substr(name, 7, length(name) - 17), substr(name, -10), tokens, cost FROM accounts
            WHERE name > 'agent ' AND name < 'agent!' AND substr(name, -10) >= ?";
        self.rows(sql, [first], |row| {
            let spent = Spending { tokens: row.get(2)?, cost: row.get(3)? };
            Ok(DailySpending { agent: row.get(0)?, day: row.get(1)?, spent })
        })
    }

    pub fn spent(&self, account: &str) -> Result<Spending> {
        let sql = "SELECT tokens, cost FROM accounts WHERE name = ?";
        Ok(self
            .rows(sql, [account], |row| Ok(Spending { tokens: row.get(0)?, cost: row.get(1)? }))?
            .pop()
            .unwrap_or_default())
    }

    /// A negative amount gives back what was reserved and not used.
    pub fn spend(&self, account: &str, amount: Spending) -> Result<()> {
        let sql = "INSERT INTO accounts VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET tokens = tokens + ?2, cost = cost + ?3";
        self.execute(sql, params![account, amount.tokens, amount.cost]).map(drop)
    }

    pub fn add_cost(&self, session: &Session, cost: f64) -> Result<()> {
        self.execute(
            "UPDATE sessions SET cost = coalesce(cost, 0) + ? WHERE number = ?",
            params![cost, session.number],
        )
        .map(drop)
    }

    /// Counts one use, unless there were `most` within `period`: then it returns how long to wait.
    /// Call it within [`Store::atomically`].
    pub fn use_secret(&self, secret: &str, most: u32, period: Duration) -> Result<Option<Duration>> {
        let (now, period) = (Timestamp::now().as_millisecond(), period.as_millis() as i64);
        self.execute(
            "DELETE FROM secret_uses WHERE secret = ? AND time <= ?",
            params![secret, now - period],
        )?;
        let sql = "SELECT time FROM secret_uses WHERE secret = ? ORDER BY time DESC LIMIT 1 OFFSET ?";
        match self.rows(sql, params![secret, most - 1], |row| row.get::<_, i64>(0))?.pop() {
            Some(oldest) => Ok(Some(Duration::from_millis((oldest + period - now).unsigned_abs()))),
            None => self.execute("INSERT INTO secret_uses VALUES (?, ?)", params![secret, now]).map(|_| None),
        }
    }
}
