//! The certificates and the key for a collector with an `https://` URL, for either protocol.

use std::{fs, sync::Arc};

use tonic::transport::{self, ClientTlsConfig, Identity};
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

use super::{
    config::ConfigError,
    variables::{Variables, names_of},
};

const MOST_FILE_BYTES: u64 = 16 << 20;

/// A PEM file, with the name of the variable that gave its path.
struct Pem {
    variable: String,
    text: Vec<u8>,
}

#[derive(Default)]
pub struct Tls {
    roots: Option<Pem>,
    /// Our chain of certificates, and its key.
    client: Option<(Pem, Pem)>,
}

impl Pem {
    fn read(option: &str, variables: &Variables<'_>) -> Result<Option<Self>, ConfigError> {
        let set = names_of(option).into_iter().find_map(|name| Some((variables.get(&name)?, name)));
        let Some((path, variable)) = set else { return Ok(None) };
        // Reading a pipe or a device might never end.
        if fs::metadata(&path).is_ok_and(|it| !it.is_file() || it.len() > MOST_FILE_BYTES) {
            return Err(ConfigError::Variable(variable, "the path of a PEM file"));
        }
        match fs::read(path) {
            Ok(text) => Ok(Some(Self { variable, text })),
            Err(error) => Err(ConfigError::File(variable, error)),
        }
    }

    fn certificates(&self) -> Result<Vec<Certificate<'static>>, ConfigError> {
        let certificate =
            |item| if let Ok(PemItem::Certificate(it)) = item { Some(it) } else { None };
        let found: Vec<_> = parse_pem(&self.text).filter_map(certificate).collect();
        let expected = "the path of a PEM file with a certificate";
        if found.is_empty() {
            Err(ConfigError::Variable(self.variable.clone(), expected))
        } else {
            Ok(found)
        }
    }

    fn key(&self) -> Result<PrivateKey<'static>, ConfigError> {
        let expected = "the path of a PEM file with a private key";
        PrivateKey::from_pem(&self.text)
            .map_err(|_| ConfigError::Variable(self.variable.clone(), expected))
    }
}

impl Tls {
    pub fn read(variables: &Variables<'_>) -> Result<Self, ConfigError> {
        let client = match (
            Pem::read("CLIENT_CERTIFICATE", variables)?,
            Pem::read("CLIENT_KEY", variables)?,
        ) {
            (Some(alone), None) | (None, Some(alone)) => {
                let expected = "set together with its counterpart, since a client needs a certificate and a key";
                return Err(ConfigError::Variable(alone.variable, expected));
            }
            (chain, key) => chain.zip(key),
        };
        Ok(Self { roots: Pem::read("CERTIFICATE", variables)?, client })
    }

    /// The certificates to trust. A container image that holds only our binary has none of the system's,
    /// and then built-in ones must serve.
    fn roots(&self) -> Result<Vec<Certificate<'static>>, ConfigError> {
        let of_the_system = || {
            let found = rustls_native_certs::load_native_certs().certs;
            Ok(found.iter().map(|der| Certificate::from_der(der).to_owned()).collect())
        };
        self.roots.as_ref().map_or_else(of_the_system, Pem::certificates)
    }

    pub fn for_http(&self) -> Result<TlsConfig, ConfigError> {
        let roots = Some(self.roots()?).filter(|roots| !roots.is_empty());
        let client = match &self.client {
            Some((chain, key)) => {
                Some(ClientCert::new_with_certs(&chain.certificates()?, key.key()?))
            }
            None => None,
        };
        Ok(TlsConfig::builder()
            .root_certs(
                roots.map_or(RootCerts::WebPki, |roots| RootCerts::Specific(Arc::new(roots))),
            )
            .client_cert(client)
            .build())
    }

    pub fn for_grpc(&self) -> Result<ClientTlsConfig, ConfigError> {
        let mut config = ClientTlsConfig::new();
        config = match (self.roots()?.is_empty(), &self.roots) {
            (true, _) => config.with_webpki_roots(),
            (false, Some(roots)) => {
                config.ca_certificate(transport::Certificate::from_pem(&roots.text))
            }
            (false, None) => config.with_native_roots(),
        };
        if let Some((chain, key)) = &self.client {
            chain.certificates().and(key.key())?;
            config = config.identity(Identity::from_pem(&chain.text, &key.text));
        }
        Ok(config)
    }
}
