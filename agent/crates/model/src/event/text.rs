//! Strings of any bytes, such as paths, and an escaped form that turns them into text and back.

use std::{
    borrow::Cow,
    cmp::Ordering,
    fmt::{self, Write},
    ops::Deref,
};

use byteview::ByteView;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// An immutable string of bytes, which need not be UTF-8. Cloning one never allocates: a short
/// string is stored inline, and a long one is shared.
///
/// In JSON, a backslash and each byte that is not UTF-8 are written in octal, as `\ooo`. `Display`
/// escapes control characters too, so its output is safe for a terminal or a log.
#[derive(Clone, Default, Eq, Hash, PartialEq)]
pub struct Text(ByteView);

impl Text {
    pub fn copy(bytes: &[u8]) -> Self {
        Self(ByteView::new(bytes))
    }

    /// The inverse of [`Self::encode`].
    pub fn decode(encoded: &str) -> Self {
        Self::copy(&unescape(encoded.as_bytes()))
    }

    /// The escaped form that JSON holds.
    pub fn encode(&self) -> Cow<'_, str> {
        match str::from_utf8(self) {
            Ok(plain) if !self.contains(&b'\\') => Cow::Borrowed(plain),
            _ => Cow::Owned(self.escape(|_| false)),
        }
    }

    /// Escapes backslashes, bytes that are not UTF-8, and the characters that `also` picks.
    fn escape(&self, also: impl Fn(char) -> bool) -> String {
        let mut text = String::with_capacity(self.len());
        let octal = |text: &mut String, bytes: &[u8]| {
            for byte in bytes {
                let _ = write!(text, "\\{byte:03o}");
            }
        };
        for chunk in self.utf8_chunks() {
            for character in chunk.valid().chars() {
                if character == '\\' || also(character) {
                    octal(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes());
                } else {
                    text.push(character);
                }
            }
            octal(&mut text, chunk.invalid());
        }
        text
    }

    /// Whether a terminal would act on the character, or reorder a line around it.
    pub fn is_control(character: char) -> bool {
        character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    }

    /// The text as one word of a shell command that an operator may paste.
    pub fn for_shell(&self) -> String {
        let shown = self.to_string();
        if shown.contains('\\') {
            // bash, zsh and POSIX.1-2024 read our octal escapes inside this kind of quotes.
            return format!("$'{}'", shown.replace('\'', "\\047"));
        }
        shlex::try_quote(&shown).map_or_else(|_| shown.clone(), Cow::into_owned)
    }
}

/// Escapes the control characters in untrusted text, so that it cannot send commands to a terminal.
pub fn harmless(text: &str) -> String {
    text.chars()
        .map(|character| {
            if Text::is_control(character) {
                Text::from(character.to_string()).to_string()
            } else {
                character.to_string()
            }
        })
        .collect()
}

/// Appends `byte` as `\ooo`.
pub fn push_octal(out: &mut Vec<u8>, byte: u8) {
    out.extend([b'\\', b'0' + (byte >> 6), b'0' + (byte >> 3 & 7), b'0' + (byte & 7)]);
}

/// Decodes each `\ooo`. Any other backslash stands for itself.
pub fn unescape(mut text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'\\') {
        return Cow::Borrowed(text);
    }
    let mut bytes = Vec::with_capacity(text.len());
    loop {
        text = match text {
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', rest @ ..] => {
                bytes.push((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return Cow::Owned(bytes),
        };
    }
}

impl Deref for Text {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl std::borrow::Borrow<[u8]> for Text {
    fn borrow(&self) -> &[u8] {
        self
    }
}

// `ByteView` would compare the first four bytes on their own first, and most paths share those.
impl Ord for Text {
    fn cmp(&self, other: &Self) -> Ordering {
        (**self).cmp(other)
    }
}

impl PartialOrd for Text {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        Self::copy(text.as_bytes())
    }
}

impl From<Vec<u8>> for Text {
    fn from(bytes: Vec<u8>) -> Self {
        Self::copy(&bytes)
    }
}

impl From<String> for Text {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl fmt::Display for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.escape(Self::is_control))
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "\"{self}\"")
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.serialize_str(&self.encode())
        } else {
            serializer.serialize_bytes(self)
        }
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return <&[u8]>::deserialize(deserializer).map(Self::copy);
        }
        let text = String::deserialize(deserializer)?;
        Ok(if text.contains('\\') { Self::decode(&text) } else { text.into() })
    }
}

impl JsonSchema for Text {
    fn schema_name() -> Cow<'static, str> {
        "Text".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "description": "A string of bytes. Each backslash, and each byte that is not valid \
                UTF-8, is written in octal, such as \\134 or \\351.",
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::{any, prop_assert, prop_assert_eq, proptest};

    use super::Text;

    #[test]
    fn only_backslashes_and_invalid_bytes_are_escaped_in_json() {
        let text = Text::copy(b"/caf\xe9 \n\\101\xc3\xa9");
        assert_eq!(serde_json::to_string(&text).unwrap(), r#""/caf\\351 \n\\134101é""#);
    }

    proptest! {
        #![proptest_config(mountscope_testing::seeded())]

        #[test]
        fn any_bytes_survive_json_and_are_harmless_on_a_terminal(bytes in any::<Vec<u8>>()) {
            let text = Text::from(bytes);
            prop_assert_eq!(&serde_json::from_str::<Text>(&serde_json::to_string(&text)?)?, &text);
            prop_assert!(!text.to_string().contains(char::is_control));
            prop_assert_eq!(Text::decode(&text.to_string()), text);
        }
    }
}
