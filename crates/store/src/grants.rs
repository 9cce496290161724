//! What the person has allowed, what they are being asked, and which projects they trust.

use std::fmt;

use anyhow::{Context, Result};
use rusqlite::params;
use serde::{Deserialize, Serialize};

use crate::{Session, Store, name, named};

#[derive(Debug, Clone, PartialEq)]
pub enum Scope {
    Always,
    Project(String),
    Session(String),
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Always => f.write_str("always"),
            Self::Project(path) => write!(f, "project {path}"),
            Self::Session(id) => write!(f, "session {id}"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Allow,
    /// Allows one request.
    Once,
    /// Wins over everything that allows.
    Deny,
    /// The person said no: nothing is allowed by it, and they are not asked again.
    Decline,
    /// The subject is a host, which may have a private address.
    Private,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub effect: Effect,
    /// A rule, or a host.
    pub subject: String,
}

impl Grant {
    /// For `steading allow`. The user will paste them into a shell, and the sandbox chose the path.
    pub fn as_arguments(&self) -> String {
        let flag = if self.effect == Effect::Private { "--private " } else { "" };
        format!("{flag}'{}'", self.subject.replace('\'', "%27"))
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Question {
    /// The method and URL of the request that raised it.
    pub request: String,
    /// What a yes means, in words.
    pub meaning: String,
    /// What a yes grants.
    pub offer: Vec<Grant>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OpenQuestion {
    pub number: i64,
    pub session: String,
    pub project: String,
    #[serde(flatten)]
    pub question: Question,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Once,
    Session,
    Project,
    Always,
    No,
}

impl Session {
    /// The scopes whose grants hold for it.
    pub fn scopes(&self) -> [Scope; 3] {
        [Scope::Always, Scope::Project(self.project.clone()), Scope::Session(self.id.clone())]
    }
}

impl Store {
    pub fn grant(&self, scope: &Scope, grant: &Grant) -> Result<()> {
        let values = params![scope.to_string(), name(grant.effect)?, grant.subject];
        self.execute("INSERT OR IGNORE INTO grants VALUES (?, ?, ?)", values).map(drop)
    }

    /// Returns whether it was there.
    pub fn revoke(&self, scope: &Scope, grant: &Grant) -> Result<bool> {
        let values = params![scope.to_string(), name(grant.effect)?, grant.subject];
        Ok(self.execute("DELETE FROM grants WHERE scope = ? AND effect = ? AND subject = ?", values)? > 0)
    }

    pub fn grants(&self, scope: &Scope) -> Result<Vec<Grant>> {
        let rows =
            self.rows("SELECT effect, subject FROM grants WHERE scope = ?", [scope.to_string()], |row| {
                Ok((row.get(0)?, row.get(1)?))
            })?;
        let grant = |(effect, subject)| {
            Ok(Grant { effect: named(effect).context("a grant is of an unknown kind")?, subject })
        };
        rows.into_iter().map(grant).collect()
    }

    /// Differs whenever another connection has written anything.
    pub fn foreign_writes(&self) -> Result<i64> {
        Ok(self.rows("PRAGMA data_version", [], |row| row.get(0))?.pop().unwrap_or(0))
    }

    pub fn ask(&self, session: &Session, question: Question) -> Result<OpenQuestion> {
        let values = params![session.number, serde_json::to_string(&question)?];
        self.execute("INSERT INTO questions (session, question) VALUES (?, ?)", values)?;
        let number = self.connection.last_insert_rowid();
        Ok(OpenQuestion { number, session: session.id.clone(), project: session.project.clone(), question })
    }

    /// Of every session, oldest first.
    pub fn questions(&self) -> Result<Vec<OpenQuestion>> {
        let sql = "SELECT questions.number, id, project, question FROM questions JOIN sessions ON session = sessions.number ORDER BY 1";
        let rows =
            self.rows(sql, [], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?, row.get::<_, String>(3)?)))?;
        let open = |(number, session, project, json): (_, _, _, String)| {
            Ok(OpenQuestion { number, session, project, question: serde_json::from_str(&json)? })
        };
        rows.into_iter().map(open).collect()
    }

    /// Returns whether it was still open.
    pub fn withdraw(&self, number: i64) -> Result<bool> {
        Ok(self.execute("DELETE FROM questions WHERE number = ?", [number])? > 0)
    }

    /// Returns false, and grants nothing, if it was answered elsewhere first.
    pub fn answer(&self, open: &OpenQuestion, answer: Answer) -> Result<bool> {
        let scope = match answer {
            Answer::Always => Scope::Always,
            Answer::Project => Scope::Project(open.project.clone()),
            Answer::Once | Answer::Session | Answer::No => Scope::Session(open.session.clone()),
        };
        self.atomically(|| {
            let was_open = self.withdraw(open.number)?;
            for grant in open.question.offer.iter().filter(|_| was_open) {
                let effect = match (answer, grant.effect) {
                    (Answer::No, Effect::Private) => continue,
                    (Answer::No, _) => Effect::Decline,
                    (Answer::Once, Effect::Allow) => Effect::Once,
                    (_, effect) => effect,
                };
                self.grant(&scope, &Grant { effect, subject: grant.subject.clone() })?;
            }
            Ok(was_open)
        })
    }

    pub fn trusted(&self, project: &str) -> Result<Option<String>> {
        Ok(self.rows("SELECT text FROM trusted WHERE project = ?", [project], |row| row.get(0))?.pop())
    }

    /// `None` takes the trust back.
    pub fn trust(&self, project: &str, text: Option<&str>) -> Result<()> {
        match text {
            Some(text) => self.execute("INSERT OR REPLACE INTO trusted VALUES (?, ?)", [project, text]),
            None => self.execute("DELETE FROM trusted WHERE project = ?", [project]),
        }
        .map(drop)
    }
}
