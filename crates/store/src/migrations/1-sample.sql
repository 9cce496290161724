INSERT INTO sessions VALUES (1, 'k3x9qd', '/p/src', '/p', 'fix it', 1798880000000, 'done', 'discarded', 0.25);
INSERT INTO events (session, time, sequence, event) SELECT 1, 1798880000000, column1, column2 FROM (VALUES
(1, '{"type":"started","session":"k3x9qd","project":"/p","sandbox":"bwrap","model":"a/b","in_place":false}'),
(2, '{"type":"command","arguments":["true"]}'),
(3, '{"type":"notice","text":"n","warning":false}'),
(4, '{"type":"preamble","system":"s","tools":[{"name":"read","description":"d","parameters":{}}]}'),
(5, '{"type":"message","text":"fix it"}'),
(6, '{"type":"retry","reason":"429","wait_seconds":1.5}'),
(7, '{"type":"reply","model":"a/b","blocks":[{"type":"thinking","text":"t","seal":{"signature":"s"}},{"type":"call","id":"c","name":"read","arguments":"{}"}],"cut_off":true,"usage":{"input":1,"cache_read":2,"cache_write":3,"output":4,"reasoning":1},"cost":0.25}'),
(8, '{"type":"tool_call","id":"c","name":"read","arguments":"{}"}'),
(9, '{"type":"tool_result","call_id":"c","text":"r","image":{"media_type":"image/png","base64":"AA=="},"failed":false}'),
(10, '{"type":"question","text":"q"}'),
(11, '{"type":"answer","text":"a"}'),
(12, '{"type":"checkpoint","files":1,"commits":0,"has_work":true,"outputs":["/o"]}'),
(13, '{"type":"ended","outcome":"done","exit_code":0,"reason":null}'),
(14, '{"type":"applied","files":1,"commits":0}'),
(15, '{"type":"undone"}'),
(16, '{"type":"discarded"}')
);
