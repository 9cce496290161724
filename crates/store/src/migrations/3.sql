-- What a model's server has been found to refuse.
CREATE TABLE quirks (
    model TEXT NOT NULL,
    quirk TEXT NOT NULL,
    PRIMARY KEY (model, quirk)
) STRICT, WITHOUT ROWID;
