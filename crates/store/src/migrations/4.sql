-- The id of the named sandbox that a session runs in. A named sandbox is a session within itself.
ALTER TABLE sessions ADD COLUMN within TEXT;
