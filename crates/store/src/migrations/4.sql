-- The id of the named sandbox that a session runs in. A named sandbox is a session within itself.
ALTER TABLE sessions ADD COLUMN within TEXT;

-- All but the events of steps and output, which are most of them. A query must repeat this condition exactly.
CREATE INDEX rare_events ON events (session, sequence) WHERE substr(event, 10, 5) NOT IN ('reply', 'tool_', 'aside', 'print');
