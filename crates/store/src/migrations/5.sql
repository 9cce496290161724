-- What a watcher has been asked on GitHub. A key is never used twice.
CREATE TABLE commissions (
    number  INTEGER PRIMARY KEY,
    key     TEXT NOT NULL UNIQUE,
    is_open INTEGER NOT NULL,
    request TEXT NOT NULL
) STRICT;

-- How far it has read each list.
CREATE TABLE bookmarks (
    list     TEXT PRIMARY KEY,
    bookmark TEXT NOT NULL
) STRICT, WITHOUT ROWID;
