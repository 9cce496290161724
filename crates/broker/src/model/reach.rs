//! Finds what would make a provider reach out on a request's behalf: its own tools, remote MCP servers, and
//! content by URL. It sees every key, a repeated one too, since a provider may heed either.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::settings::Api;

/// How the types of tools start that run in the client. Any other is taken for the provider's own.
const CLIENT_TOOLS: &[&str] = &[
    "apply_patch",
    "bash_",
    "computer_",
    "custom",
    "function",
    "local_shell",
    "memory_",
    "namespace",
    "text_editor_",
    "tool_search",
];
/// These and the next are in lower case, without underscores.
const OUTWARD_KEYS: &[&str] =
    &["container", "fileuri", "fileurl", "mcpservers", "plugins", "websearchoptions"];
/// The model's own words, and schemas. Any key may occur in them.
const OPAQUE_KEYS: &[&str] = &[
    "args",
    "arguments",
    "functiondeclarations",
    "inputschema",
    "metadata",
    "parameters",
    "response",
    "responsejsonschema",
    "responseschema",
    "schema",
];

/// Returns the model, where it names just one. The error says what was found, or that the body is not JSON.
pub(crate) fn check(api: Api, body: &[u8]) -> Result<Option<String>, String> {
    let (mut reader, models) = (serde_json::Deserializer::from_slice(body), RefCell::default());
    let scanned =
        Scan { api, place: Place::Top, models: &models }.deserialize(&mut reader).and_then(|()| reader.end());
    scanned.map(|()| <[String; 1]>::try_from(models.take()).ok().map(|[model]| model)).map_err(|error| {
        match error.to_string().rsplit_once(" at line ") {
            Some((found, _)) if error.is_data() => format!("{found:.200}"),
            _ => "a body that is not JSON".into(),
        }
    })
}

#[derive(Clone, Copy)]
struct Scan<'a> {
    api: Api,
    place: Place,
    models: &'a RefCell<Vec<String>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Top,
    Model,
    Anywhere,
    /// A list there is a conversation, and an object is a call's arguments.
    Input,
    Tools,
    ToolType,
    Address,
}

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> DeserializeSeed<'de> for Scan<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Scan<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(Key(key)) = map.next_key()? {
            let is_plain = key.bytes().all(|b| b.is_ascii_lowercase());
            let name =
                if is_plain { Cow::from(&*key) } else { key.replace('_', "").to_ascii_lowercase().into() };
            let place = match &*name {
                _ if self.place == Place::Top && key == "model" => Some(Place::Model),
                name if OPAQUE_KEYS.contains(&name)
                    || self.place == Place::Input && self.api == Api::Anthropic =>
                {
                    None
                }
                _ if self.place == Place::Tools && self.api == Api::Gemini => return Err(own_tool(&key)),
                name if OUTWARD_KEYS.contains(&name) => match map.next_value::<serde_json::Value>()? {
                    value if value.is_null() || value.as_array().is_some_and(Vec::is_empty) => continue,
                    _ => return Err(de::Error::custom(format!("`{key}`"))),
                },
                "type" if self.place == Place::Tools => Some(Place::ToolType),
                "tools" => Some(Place::Tools),
                "input" => Some(Place::Input),
                "url" | "imageurl" => Some(Place::Address),
                _ => Some(Place::Anywhere),
            };
            match place {
                Some(place) => map.next_value_seed(Self { place, ..self })?,
                None => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let place = if matches!(self.place, Place::Input | Place::Top | Place::Model) {
            Place::Anywhere
        } else {
            self.place
        };
        while list.next_element_seed(Self { place, ..self })?.is_some() {}
        Ok(())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        match self.place {
            Place::ToolType if !CLIENT_TOOLS.iter().any(|start| text.starts_with(start)) => {
                Err(own_tool(text))
            }
            Place::Address if !text.starts_with("data:") => Err(E::custom("content by URL")),
            Place::Model => {
                self.models.borrow_mut().push(text.to_owned());
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}

fn own_tool<E: de::Error>(name: &str) -> E {
    E::custom(format!("the provider's own tool `{name}`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_provider_would_fetch_or_run_is_found() {
        use Api::{Anthropic, Gemini, Openai, OpenaiResponses as Responses};
        for (api, body, found) in [
            (
                Anthropic,
                r#"{"tools":[{"name":"a","input_schema":{"type":"object","properties":{"url":"x"}}}]}"#,
                "",
            ),
            (
                Anthropic,
                r#"{"messages":[{"content":[{"type":"tool_use","input":{"url":"https://a"}}]}],"n":1.5}"#,
                "",
            ),
            (
                Anthropic,
                r#"{"tools":[{"type":"web_fetch_20250910"}],"mcp_servers":[]}"#,
                "`web_fetch_20250910`",
            ),
            (
                Anthropic,
                r#"{"tools":[{"typ\u0065":"web_search","type":"custom"}],"tools":[]}"#,
                "`web_search`",
            ),
            (Anthropic, r#"{"mcp_servers":[{"name":"a"}]}"#, "`mcp_servers`"),
            (
                Anthropic,
                r#"{"messages":[{"content":[{"source":{"type":"url","url":"https://a"}}]}]}"#,
                "by URL",
            ),
            (
                Responses,
                r#"{"input":[{"content":[{"image_url":"data:image/png;base64,AA"}]}],"text":null}"#,
                "",
            ),
            (Responses, r#"{"input":[{"content":[{"image_url":"https://a"}]}]}"#, "by URL"),
            (Responses, r#"{"input":[{"tools":[{"type":"namespace","tools":[{"type":"mcp"}]}]}]}"#, "`mcp`"),
            (Openai, r#"{"messages":[{"content":[{"image_url":{"url":"https://a"}}]}]}"#, "by URL"),
            (Gemini, r#"{"request":{"tools":[{"functionDeclarations":[{"name":"a"}]}]}}"#, ""),
            (Gemini, r#"{"tools":{"url_context":{}}}"#, "`url_context`"),
            (Gemini, r#"{"contents":[{"parts":[{"file_data":{"file_uri":"https://a"}}]}]}"#, "`file_uri`"),
            (Gemini, r#"{} {"tools":[{"googleSearch":{}}]}"#, "not JSON"),
        ] {
            let said = check(api, body.as_bytes()).err().unwrap_or_default();
            assert!(said.ends_with(found) && said.is_empty() == found.is_empty(), "{body}: {said}");
        }
    }
}
