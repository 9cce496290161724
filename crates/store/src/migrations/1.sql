CREATE TABLE sessions (
    number  INTEGER PRIMARY KEY,
    id      TEXT NOT NULL UNIQUE,
    -- The folder that it was started from, and the project around that folder.
    folder  TEXT NOT NULL,
    project TEXT NOT NULL,
    title   TEXT NOT NULL,
    started INTEGER NOT NULL,
    -- The rest sums up the session's events.
    outcome TEXT,
    work    TEXT NOT NULL,
    cost    REAL
) STRICT;

CREATE INDEX sessions_by_project ON sessions (project);

CREATE TABLE events (
    session  INTEGER NOT NULL REFERENCES sessions (number) ON DELETE CASCADE,
    sequence INTEGER NOT NULL,
    -- Milliseconds since 1970.
    time     INTEGER NOT NULL,
    event    TEXT NOT NULL,
    PRIMARY KEY (session, sequence)
) STRICT;
