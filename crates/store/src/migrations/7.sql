-- For the web page, which lists these often. A query must repeat an index's condition exactly.
CREATE INDEX loop_events ON events (session, sequence) WHERE substr(event, 10, 5) = 'loop"';
CREATE INDEX denied_requests ON requests (session) WHERE instr(request, '"decision":"denied"');
CREATE INDEX sessions_by_lodging ON sessions (within) WHERE within NOTNULL;
