//! The TLS settings for a collector with an `https://` URL, for either protocol.

use std::{fs, sync::Arc};

use rustls::{
    ClientConfig, ConfigBuilder, RootCertStore,
    client::WantsClientCert,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::{
    config::ConfigError,
    variables::{Variables, names_of},
};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Reads the certificates and the key that the variables name.
pub fn from_variables(variables: &Variables<'_>) -> Result<ClientConfig, ConfigError> {
    let chain = Pem::read("CLIENT_CERTIFICATE", variables)?;
    let key = Pem::read("CLIENT_KEY", variables)?;
    let identity = match (chain, key) {
        (Some(alone), None) | (None, Some(alone)) => {
            return Err(alone.must_be(
                "set together with its counterpart, since a client needs a certificate and a key",
            ));
        }
        (chain, key) => chain.zip(key),
    };
    let builder = trusting(roots(variables)?)?;
    Ok(match identity {
        Some((chain, key)) => builder.with_client_auth_cert(chain.certificates()?, key.key()?)?,
        None => builder.with_no_client_auth(),
    })
}

/// Settings that need no file. With an `http://` collector, only an `https://` proxy uses them.
pub fn built_in() -> Result<ClientConfig, ConfigError> {
    Ok(trusting(built_in_roots())?.with_no_client_auth())
}

fn trusting(
    roots: RootCertStore,
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
    Ok(builder.with_safe_default_protocol_versions()?.with_root_certificates(roots))
}

/// The certificates to trust: those that a variable names, or else the system's. A container image that
/// holds only our binary has none of the system's, and then the built-in ones are used.
fn roots(variables: &Variables<'_>) -> Result<RootCertStore, ConfigError> {
    let certificates = match Pem::read("CERTIFICATE", variables)? {
        Some(file) => file.certificates()?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    if certificates.is_empty() {
        return Ok(built_in_roots());
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    Ok(roots)
}

fn built_in_roots() -> RootCertStore {
    RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.to_vec() }
}

/// A PEM file, with the name of the variable that gave its path.
struct Pem {
    variable: String,
    text: Vec<u8>,
}

impl Pem {
    fn read(option: &str, variables: &Variables<'_>) -> Result<Option<Self>, ConfigError> {
        let set = names_of(option).into_iter().find_map(|name| Some((variables.get(&name)?, name)));
        let Some((path, variable)) = set else { return Ok(None) };
        // Reading a pipe or a device might never end.
        if fs::metadata(&path).is_ok_and(|file| !file.is_file() || file.len() > MAX_FILE_BYTES) {
            return Err(ConfigError::Variable(variable, "the path of a PEM file"));
        }
        match fs::read(path) {
            Ok(text) => Ok(Some(Self { variable, text })),
            Err(error) => Err(ConfigError::File(variable, error)),
        }
    }

    /// The file's certificates, of which there is at least one.
    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
        let found: Vec<_> = CertificateDer::pem_slice_iter(&self.text).flatten().collect();
        if found.is_empty() {
            return Err(self.must_be("the path of a PEM file with a certificate"));
        }
        Ok(found)
    }

    fn key(&self) -> Result<PrivateKeyDer<'static>, ConfigError> {
        // The parser's own error is left out, because it can quote a line of the file.
        PrivateKeyDer::from_pem_slice(&self.text)
            .map_err(|_| self.must_be("the path of a PEM file with a private key"))
    }

    fn must_be(&self, expected: &'static str) -> ConfigError {
        ConfigError::Variable(self.variable.clone(), expected)
    }
}

#[cfg(test)]
mod tests {
    use super::Pem;

    #[test]
    fn a_damaged_section_does_not_hide_the_certificates_around_it() {
        let section =
            |body| format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n");
        let unfinished = "-----BEGIN CERTIFICATE-----\nAAAA\n";
        let text = ["AAAA", "!", "BBBB"].map(section).concat() + unfinished;
        let file = Pem { variable: String::new(), text: text.into_bytes() };
        assert_eq!(file.certificates().unwrap().len(), 2);
    }
}
