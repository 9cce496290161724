-- What has come for a resident agent. A letter that is dealt with leaves its key, so that it is not taken twice.
CREATE TABLE inbox (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    agent  TEXT NOT NULL,
    key    TEXT NOT NULL,
    chat   TEXT NOT NULL,
    time   INTEGER NOT NULL,
    -- One that does not waits for one that does.
    wakes  INTEGER NOT NULL,
    letter TEXT,
    UNIQUE (agent, key)
) STRICT;

CREATE INDEX waiting_letters ON inbox (agent, chat) WHERE letter NOTNULL;

CREATE TABLE outbox (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    agent  TEXT NOT NULL,
    chat   TEXT NOT NULL,
    post   TEXT NOT NULL
) STRICT;

CREATE INDEX waiting_posts ON outbox (agent, chat);

-- What was said to a resident agent and by it. The key is its letter's, and the sequence its event's.
CREATE TABLE sayings (
    number   INTEGER PRIMARY KEY,
    agent    TEXT NOT NULL,
    class    TEXT NOT NULL,
    chat     TEXT NOT NULL,
    session  TEXT NOT NULL,
    sequence INTEGER,
    key      TEXT,
    time     INTEGER NOT NULL,
    text     TEXT NOT NULL
) STRICT;

CREATE INDEX sayings_by_session ON sayings (agent, session);
CREATE INDEX sayings_by_key ON sayings (agent, key) WHERE key NOTNULL;

CREATE VIRTUAL TABLE words USING fts5 (text, content = sayings, content_rowid = number, tokenize = 'porter unicode61');

CREATE TRIGGER saying_added AFTER INSERT ON sayings BEGIN
    INSERT INTO words (rowid, text) VALUES (new.number, new.text);
END;

CREATE TRIGGER saying_removed AFTER DELETE ON sayings BEGIN
    INSERT INTO words (words, rowid, text) VALUES ('delete', old.number, old.text);
END;
