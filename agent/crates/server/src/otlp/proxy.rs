//! Chooses the proxy for OTLP/HTTP from the usual variables.
//!
//! hyper-util's `Matcher` only parses the proxy's URL here. Its own rules would send some users' events
//! another way: it chooses a variable by the collector's scheme, and its `NO_PROXY=*` matches no IP address.

use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use super::variables::Variables;

/// The first of these that holds a URL is used, whatever the collector's scheme is.
const PROXY_VARIABLES: [&str; 6] =
    ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

/// Gives `None` if the collector is to be reached directly.
pub fn for_collector(collector: &Uri, variables: &mut Variables<'_>) -> Option<Intercept> {
    let host = collector.host()?.trim_matches(['[', ']']).to_ascii_lowercase();
    let exceptions = variables.get("NO_PROXY").or_else(|| variables.get("no_proxy"));
    let exceptions = exceptions.unwrap_or_default().to_ascii_lowercase();
    if exceptions.split(',').any(|pattern| matches(pattern.trim().trim_matches(['[', ']']), &host))
    {
        return None;
    }
    let (name, proxy) = PROXY_VARIABLES.into_iter().find_map(|name| {
        let matcher = Matcher::builder().all(variables.get(name)?).build();
        Some((name, matcher.intercept(collector)?))
    })?;
    if !matches!(proxy.uri().scheme_str(), Some("http" | "https")) {
        variables
            .warnings
            .push(format!("{name} is ignored, because OTLP cannot use a SOCKS proxy"));
        return None;
    }
    Some(proxy)
}

/// Whether an entry of `NO_PROXY` matches a host. A `*` or a dot at either end makes it match a part.
fn matches(pattern: &str, host: &str) -> bool {
    if pattern.starts_with(['*', '.']) {
        host.ends_with(pattern.trim_start_matches('*'))
    } else if pattern.ends_with(['*', '.']) {
        host.starts_with(pattern.trim_end_matches('*'))
    } else {
        host == pattern
    }
}

#[cfg(test)]
mod tests {
    use super::{Variables, for_collector};

    /// The URL of the proxy, and the warnings.
    fn choose(collector: &str, set: &[(&str, &str)]) -> (Option<String>, Vec<String>) {
        let look_up = |name: &str| {
            set.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).to_owned())
        };
        let mut variables = Variables::new(&look_up);
        let proxy = for_collector(&collector.parse().unwrap(), &mut variables);
        (proxy.map(|proxy| proxy.uri().to_string()), variables.warnings)
    }

    #[test]
    fn the_first_variable_with_a_url_wins_whatever_the_scheme() {
        let set =
            [("ALL_PROXY", "no url"), ("https_proxy", "u:pw@a:1"), ("HTTP_PROXY", "http://b")];
        assert_eq!(choose("http://c", &set).0.unwrap(), "http://a:1/");
        assert_eq!(choose("https://c", &set[2..]).0.unwrap(), "http://b/");
        assert_eq!(choose("https://c", &[]).0, None);
    }

    #[test]
    fn no_proxy_matches_a_whole_host_or_one_end_of_it() {
        for (exceptions, collector, is_direct) in [
            ("*", "http://127.0.0.1:4318", true),
            ("other, C.Example", "http://c.example", true),
            (".example", "http://c.example", true),
            ("*.example", "http://c.example", true),
            ("127.0.*", "http://127.0.0.1", true),
            ("127.", "http://127.0.0.1", true),
            ("example", "http://c.example", false),
            (",", "http://c.example", false),
        ] {
            let (proxy, _) = choose(collector, &[("HTTP_PROXY", "p:1"), ("no_proxy", exceptions)]);
            assert_eq!(proxy.is_none(), is_direct, "{exceptions}");
        }
    }

    #[test]
    fn a_socks_proxy_is_ignored_with_a_warning_that_does_not_quote_it() {
        let (proxy, warnings) = choose("http://c", &[("ALL_PROXY", "socks5://u:CANARY@p")]);
        assert_eq!(proxy, None);
        assert_eq!(warnings, ["ALL_PROXY is ignored, because OTLP cannot use a SOCKS proxy"]);
    }
}
