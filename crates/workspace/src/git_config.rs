//! The user's git settings, as far as they may enter a sandbox. Only known keys do.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::PathBuf;

use sandbox::secret_files::without_userinfo;

/// `*` stands for any subsection or name.
const COPIED: &[&str] = &[
    "branch.*.merge",
    "branch.*.remote",
    "core.autocrlf",
    "core.eol",
    "core.filemode",
    "core.repositoryformatversion",
    "core.sparsecheckout",
    "core.sparsecheckoutcone",
    "core.symlinks",
    "extensions.objectformat",
    "extensions.partialclone",
    "filter.*.clean",
    "filter.*.process",
    "filter.*.required",
    "filter.*.smudge",
    "index.*",
    "init.defaultbranch",
    "remote.*.fetch",
    "remote.*.partialclonefilter",
    "remote.*.promisor",
    "remote.*.url",
    "submodule.*.active",
    "submodule.*.url",
    "submodule.active",
    "user.email",
    "user.name",
];

/// A filter's command can hold a key or a password, so it goes in only if it has no other arguments than these.
const FILTER_ARGUMENTS: &[&str] =
    &["clean", "smudge", "filter-process", "--skip", "--", "%f", "-m", "nbstripout"];

const CREDENTIAL_WORDS: &[&str] = &["credential", "extraheader", "cookiefile", "token", "pass", "secret"];

/// A copy has other inodes and change times, which would make git read every file again. Packing
/// borrowed objects would be wasted work.
const OURS: &str =
    "[core]\n\tcheckStat = minimal\n\ttrustctime = false\n[gc]\n\tauto = 0\n[maintenance]\n\tauto = false\n";
const FALLBACK_IDENTITY: &str = "[user]\n\tname = steading\n\temail = steading@localhost\n";

/// The arguments whose output [`Config::parse`] reads.
pub(crate) const LISTING: &[&str] = &["config", "--list", "-z", "--show-scope", "--show-origin"];

pub(crate) struct Config(Vec<Setting>);

struct Setting {
    is_local: bool,
    file: Option<PathBuf>,
    key: String,
    value: String,
}

impl Setting {
    /// The filter's name, if this is a command of one that must stay out.
    fn withheld_filter(&self) -> Option<&str> {
        let ("filter", filter, "clean" | "smudge" | "process") = split(&self.key) else { return None };
        let mut words = self.value.split_whitespace();
        let is_plain = words.next().is_none_or(|program| !program.contains('='))
            && words.all(|word| FILTER_ARGUMENTS.contains(&word));
        filter.filter(|_| !is_plain)
    }
}

impl Config {
    pub(crate) fn parse(listing: &[u8]) -> Self {
        let listing = String::from_utf8_lossy(listing);
        let fields: Vec<&str> = listing.split('\0').collect();
        let settings =
            fields.as_chunks::<3>().0.iter().filter(|fields| fields[0] != "command").map(|fields| {
                let (key, value) = fields[2].split_once('\n').unwrap_or((fields[2], "true"));
                Setting {
                    is_local: matches!(fields[0], "local" | "worktree"),
                    file: fields[1].strip_prefix("file:").map(PathBuf::from),
                    key: key.to_owned(),
                    value: value.to_owned(),
                }
            });
        Self(settings.collect())
    }

    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().rev().find(|setting| setting.key == key).map(|setting| setting.value.as_str())
    }

    /// Every file that a setting came from.
    pub(crate) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.0.iter().filter_map(|setting| setting.file.as_ref())
    }

    /// The keys of the repository's own settings that hold credentials, safe to print.
    pub(crate) fn credentials(&self) -> Vec<String> {
        let is_credential = |Setting { key, value, .. }: &&Setting| {
            let (section, _, name) = split(key);
            [key, value].iter().any(|text| without_userinfo(text) != **text)
                || CREDENTIAL_WORDS.iter().any(|word| section.contains(word) || name.contains(word))
        };
        let local = self.0.iter().filter(|setting| setting.is_local);
        local.filter(is_credential).map(|setting| without_userinfo(&setting.key)).collect()
    }

    /// The repository's own filters that cannot work inside. git-crypt's key is in the metadata.
    pub(crate) fn broken_filters(&self) -> BTreeSet<&str> {
        let local = self.0.iter().filter(|setting| setting.is_local);
        let keyed = |setting: &Setting| setting.key.starts_with("filter.git-crypt").then_some("git-crypt");
        local.filter_map(|setting| setting.withheld_filter().or(keyed(setting))).collect()
    }

    pub(crate) fn for_sandbox(&self) -> String {
        let quoted = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let mut text = FALLBACK_IDENTITY.to_owned();
        let copied = self.0.iter().filter(|setting| setting.withheld_filter().is_none());
        // Git then refuses those files, and does not commit them unfiltered.
        let required = self.0.iter().filter_map(Setting::withheld_filter);
        let required = required.map(|filter| (format!("filter.{filter}.required"), "true"));
        for (key, value) in
            copied.map(|setting| (setting.key.clone(), setting.value.as_str())).chain(required)
        {
            let (section, subsection, name) = split(&key);
            let is_copied = |pattern: &&str| {
                let (wanted_section, wanted_subsection, wanted_name) = split(pattern);
                (wanted_section, wanted_subsection.is_some()) == (section, subsection.is_some())
                    && (wanted_name == name || wanted_name == "*")
            };
            if COPIED.iter().any(is_copied) {
                let subsection = subsection.map(|name| format!(" \"{}\"", quoted(&without_userinfo(name))));
                let value = quoted(&without_userinfo(value));
                let _ =
                    writeln!(text, "[{section}{}]\n\t{name} = \"{value}\"", subsection.unwrap_or_default());
            }
        }
        text + OURS
    }
}

fn split(key: &str) -> (&str, Option<&str>, &str) {
    let (section, rest) = key.split_once('.').unwrap_or((key, ""));
    match rest.rsplit_once('.') {
        Some((subsection, name)) => (section, Some(subsection), name),
        None => (section, None, rest),
    }
}
