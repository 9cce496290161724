//! Files of shell assignments, read as data. Nothing in one is run, and it cannot read our environment.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

const VALUE_BYTES: usize = 64 << 10;
/// What all uses of variables may add up to.
const COPIED_BYTES: usize = 4 << 20;
const NESTING: usize = 16;
/// The one flaw for which a shell, too, would refuse the file.
pub const UNCLOSED: &str = "a quote or a brace is not closed";

/// By name, in capitals, each with its line. A value that takes a shell to work out is an error, which says why.
pub type Assignments = BTreeMap<String, (usize, Result<String, String>)>;

struct Reader<'a> {
    rest: Peekable<Chars<'a>>,
    found: Assignments,
    line: usize,
    copied: usize,
    flaw: Option<&'static str>,
}

/// Also returns the numbers of the lines that are something else.
pub fn parse(text: &str) -> (Assignments, Vec<usize>) {
    let mut reader =
        Reader { rest: text.chars().peekable(), found: Assignments::new(), line: 1, copied: 0, flaw: None };
    let mut skipped = Vec::new();
    loop {
        reader.take_while(|c| c.is_whitespace() || c == ';');
        let (line, Some(&first)) = (reader.line, reader.rest.peek()) else { return (reader.found, skipped) };
        let name = reader.name();
        reader.take_while(is_blank);
        if reader.rest.next_if_eq(&'=').is_some() {
            // A shell would not take `NAME = value`, but its meaning is plain.
            let has_gap = !reader.take_while(is_blank).is_empty();
            let is_empty = has_gap && reader.rest.peek() == Some(&'#');
            let value =
                if is_empty { String::new() } else { reader.word(|c| c.is_whitespace() || c == ';', 0) };
            let value = reader.flaw.take().map_or(Ok(value), |flaw| Err(format!("line {line}: {flaw}")));
            reader.found.insert(name, (line, value));
        } else if !matches!(name.as_str(), "EXPORT" | "READONLY") {
            reader.take_while(|c| c != '\n');
            skipped.extend((first != '#').then_some(line));
        }
    }
}

fn is_blank(c: char) -> bool {
    c == ' ' || c == '\t'
}

impl Reader<'_> {
    fn next_if(&mut self, wanted: impl Fn(char) -> bool) -> Option<char> {
        self.rest.next_if(|&c| wanted(c)).inspect(|&c| self.line += usize::from(c == '\n'))
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> String {
        std::iter::from_fn(|| self.next_if(&wanted)).collect()
    }

    fn name(&mut self) -> String {
        self.take_while(|c| c.is_ascii_alphanumeric() || c == '_').to_ascii_uppercase()
    }

    fn close(&mut self, mark: char) {
        if self.next_if(|c| c == mark).is_none() {
            self.flaw = Some(UNCLOSED);
        }
    }

    fn word(&mut self, ends: fn(char) -> bool, depth: usize) -> String {
        let (mut text, is_quoted) = (String::new(), ends('"'));
        while let Some(c) = self.next_if(|c| !ends(c)) {
            match c {
                _ if depth > NESTING || text.len() > VALUE_BYTES => {
                    self.flaw = Some("the value is too large")
                }
                '\\' => match self.next_if(|c| !is_quoted || "$`\"\\\n".contains(c)) {
                    Some('\n') => {}
                    escaped => text.push(escaped.unwrap_or('\\')),
                },
                '\'' if !is_quoted => {
                    text += &self.take_while(|c| c != '\'');
                    self.close('\'');
                }
                '"' => {
                    text += &self.word(|c| c == '"', depth + 1);
                    self.close('"');
                }
                '$' if self.rest.peek() != Some(&'(') => text += &self.expansion(depth),
                '$' | '`' => self.flaw = Some("it would run a command, and the file is only read"),
                c => text.push(c),
            }
        }
        text
    }

    fn expansion(&mut self, depth: usize) -> String {
        let (is_braced, name) = (self.next_if(|c| c == '{').is_some(), self.name());
        if self.copied > COPIED_BYTES {
            self.flaw = Some("the file's variables expand to too much text");
            return String::new();
        }
        let known = self.found.get(&name).map(|(_, value)| value.clone()).transpose().unwrap_or_else(|_| {
            self.flaw = Some("it uses a value that cannot be read");
            None
        });
        self.copied += known.as_ref().map_or(0, String::len);
        if !is_braced {
            return if name.is_empty() { "$".into() } else { known.unwrap_or_default() };
        }
        let takes_empty = self.next_if(|c| c == ':').is_none();
        let has_default = self.next_if(|c| c == '-' || c == '=').is_some();
        let default = self.word(|c| c == '}', depth + 1);
        self.close('}');
        if !has_default && !default.is_empty() {
            self.flaw = Some("of a shell's expansions, only ${NAME:-default} is read");
        }
        known.filter(|value| takes_empty || !value.is_empty()).unwrap_or(default)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_as_a_shell_would_have_them() {
        let text = "# a 'comment\n\nexport A=1 # one\nb = 'x $A #'\nC=\"${NOT_SET:-\"$A\"0},${A:-2} \\\"q\\\" \\n\"\n\
                    D=\"two\\\n lines\"; E= # none\nif true; then\nF=$(id -u)\nG=${F}\nH=a#b\\ c\nI=\"$HOME$\"\nJ='open";
        let (found, skipped) = parse(text);
        let value = |name: &str| found[name].1.clone().unwrap_or_else(|flaw| flaw);
        let expected = ["1", "x $A #", "10,1 \"q\" \\n", "two lines", "", "a#b c", "$"];
        assert_eq!(["A", "B", "C", "D", "E", "H", "I"].map(value), expected);
        assert!(value("F").starts_with("line 9: it would run") && value("G").starts_with("line 10: it uses"));
        assert!(value("J").starts_with("line 13: a quote"));
        assert_eq!(skipped, [8, 9]);
    }

    #[test]
    fn no_text_hangs_it_or_fills_the_memory() {
        let mut random = fastrand::Rng::with_seed(7);
        let pieces =
            ["A=", "$A", "$A$A", "${A:-", "}", "\"", "'", "\\", "\n", " ", "#", "é", "export ", "$(", "="];
        for _ in 0..2000 {
            let text: String = (0..200).map(|_| pieces[random.usize(..pieces.len())]).collect();
            assert!(
                parse(&text)
                    .0
                    .values()
                    .flat_map(|(_, value)| value)
                    .all(|value| value.len() < 8 * VALUE_BYTES)
            );
        }
        assert!(parse(&"A=x$A$A\n".repeat(100)).0["A"].1.is_err());
        assert!(parse(&format!("A={}\n{}", "x".repeat(60_000), "B=$A\n".repeat(100))).0["B"].1.is_err());
    }
}
