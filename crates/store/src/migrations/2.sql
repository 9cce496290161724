-- The audit log. A row is written before its request is sent, and completed afterwards.
CREATE TABLE requests (
    number       INTEGER PRIMARY KEY,
    session      INTEGER NOT NULL REFERENCES sessions (number) ON DELETE CASCADE,
    time         INTEGER NOT NULL,
    -- A store::Request, and then a store::Completion, as JSON.
    request      TEXT NOT NULL,
    completion   TEXT
) STRICT;

CREATE INDEX requests_by_session ON requests (session);

-- The person's answers. The scope is `always`, `project PATH` or `session ID`.
CREATE TABLE grants (
    scope   TEXT NOT NULL,
    effect  TEXT NOT NULL,
    subject TEXT NOT NULL,
    PRIMARY KEY (scope, effect, subject)
) STRICT, WITHOUT ROWID;

-- Only the open ones.
CREATE TABLE questions (
    number   INTEGER PRIMARY KEY AUTOINCREMENT,
    session  INTEGER NOT NULL REFERENCES sessions (number) ON DELETE CASCADE,
    question TEXT NOT NULL
) STRICT;

-- What is spent or reserved, for each session, and for each agent and for all of them by the day.
CREATE TABLE accounts (
    name   TEXT PRIMARY KEY,
    tokens INTEGER NOT NULL,
    cost   REAL NOT NULL
) STRICT, WITHOUT ROWID;

-- Recent uses of the secrets that have a rate limit.
CREATE TABLE secret_uses (
    secret TEXT NOT NULL,
    time   INTEGER NOT NULL
) STRICT;

CREATE INDEX secret_uses_by_time ON secret_uses (secret, time);

-- Each project's steading.toml, as it was when the person trusted it.
CREATE TABLE trusted (
    project TEXT PRIMARY KEY,
    text    TEXT NOT NULL
) STRICT;
