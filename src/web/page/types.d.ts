// The shapes that the API sends. Only the type checker reads this file.

type State = "running" | "crashed" | "done" | "failed" | "limit" | "question" | "interrupted";
type Work = "unknown" | "unchanged" | "unapplied" | "applied" | "discarded" | "set_aside" | "lasting";

interface Session {
  id: string;
  project: string;
  title: string;
  started: string;
  state: State;
  work: Work;
  cost: number | null;
  events: number;
  within?: string;
  agent: string | null;
  sandbox: string | null;
  loop: Standing | null;
}

interface Standing {
  agent: string | null;
  model: string | null;
  check: string | null;
  race: string | null;
  attempt: number | null;
  iterations: number;
  files: number;
  seconds: number;
  tasks: number;
  open_tasks: number;
  complaint: string | null;
}

interface Race {
  name: string;
  winner: string | null;
  oldest: string;
  attempts: (Session & { loop: Standing })[];
}

interface Sandbox {
  name: string;
  id: string;
  state: string;
  project: string;
  sandbox: string | null;
  image: string | null;
  ports: string[];
  cost: number | null;
  programs: string[];
}

interface Spending {
  cost: number;
  tokens: number;
}

interface Day extends Spending {
  day: string;
  agents: Record<string, Spending>;
}

interface Agent {
  agent: string;
  channels: string[];
  waiting: number;
  troubles: string[];
  today: Spending;
  total: Spending;
}

interface Question {
  number: number;
  session: string;
  project: string;
  agent: string | null;
  request: string;
  meaning: string;
  offer: { effect: string; subject: string }[];
}

interface NetworkEntry {
  number: number;
  time: string;
  method: string;
  url: string;
  decision: "allowed" | "denied";
  reason: string;
  remedy?: string;
  secrets?: string[];
  detail?: string;
  status?: number | null;
  sent_bytes?: number;
  received_bytes?: number;
  milliseconds?: number;
  tokens?: number;
  cost?: number;
  error?: string;
}

type Counts = Record<string, number>;

interface Receipt extends Record<"hosts" | "secrets" | "writes" | "denials" | "remedies", Counts> {
  changes: string;
  files: string[];
  cost: number | null;
  tokens: number;
  model_requests: number;
}

interface Changes {
  parts: {
    files: { path: string; change: string }[];
    commits: string[];
    review: { path: string; reason: string }[];
    patch: string;
    version: string;
    is_cut?: boolean;
  }[];
  remarks: string;
}

interface Conversation {
  session: string | null;
  messages: { time: string; from: string; text: string }[];
}

interface Post {
  type: "post";
  text: string;
  files: string[];
  buttons: [label: string, command: string][];
  failed: boolean;
}

type Sight = Post | { type: "doing"; text: string | null };

interface ToolCall {
  type: "tool_call";
  id: string;
  name: string;
  arguments: string;
}

interface ToolResult {
  type: "tool_result";
  call_id: string;
  text: string;
  image?: { media_type: string };
  failed: boolean;
}

type Block = { type: "text" | "thinking"; text: string } | { type: "call" };

type SessionEvent =
  | ToolCall
  | ToolResult
  | { type: "aside"; of: string; event: SessionEvent }
  | { type: "started" | "resumed" | "up"; sandbox: string; model?: string | null }
  | { type: "message" | "answer" | "nudge" | "plan" | "question" | "printed"; text: string }
  | { type: "notice"; text: string; warning: boolean }
  | { type: "machine_log"; source: string; text: string }
  | { type: "command"; arguments: string[] }
  | { type: "preamble"; system: string; tools: { name: string }[] }
  | { type: "reply"; model: string; blocks: Block[]; cost: number | null }
  | { type: "retry"; reason: string; wait_seconds: number }
  | { type: "permission"; request: string; meaning: string }
  | { type: "forked"; from: string }
  | { type: "rewound"; turns: number }
  | { type: "compacted"; tokens_before: number; tokens_after: number; summary: string | null }
  | { type: "loop"; plan: string | null; check: string | null; protected_count: number }
  | { type: "iteration"; number: number }
  | {
      type: "iteration_ended";
      number: number;
      has_progress: boolean;
      files: number;
      reply: string | null;
      failure: string | null;
      milliseconds: number;
      total_cost: number | null;
    }
  | { type: "check"; passed: boolean; output: string }
  | { type: "waiting"; reason: string; until: string }
  | { type: "checkpoint"; files: number; commits: number; has_work: boolean; outputs: string[] }
  | { type: "applied"; files: number; commits: number }
  | { type: "ended"; outcome: string; exit_code: number; reason: string | null }
  | { type: "pinned" | "plan_accepted" | "uncompacted" | "set_aside" | "undone" | "discarded" };

type SessionRecord = SessionEvent & { sequence: number; time: string; is_cut?: boolean };

/** What an element can hold. A string is always text. */
type Child = Node | string | null | undefined | false | Child[];
