//! Lets a client certificate be of any version.
//!
//! `openssl x509 -req` has long made certificates of version 1, and the API server accepts them. rustls parses ours
//! only to compare it with its key, and refuses any but version 3 there. It leaves that out for a key that does not
//! tell its public half. So kube is given such keys, and [`check`] does the comparing.

use std::sync::Arc;

use rustls::{
    SignatureAlgorithm, SignatureScheme,
    crypto::{CryptoProvider, KeyProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{Signer, SigningKey},
};

use super::KubeconfigFault;

/// kube takes its keys from the default provider of the process, which nothing else uses.
pub fn allow_every_version() {
    // This fails only if it has been done before.
    let _ = CryptoProvider { key_provider: &OpaqueKeys, ..aws_lc_rs::default_provider() }
        .install_default();
}

/// Checks that these two PEM texts are a certificate and its key. The parsers' own errors are left out, because
/// they can quote a key.
pub fn check(certificate: &[u8], key: &[u8]) -> Result<(), KubeconfigFault> {
    let certificate = CertificateDer::from_pem_slice(certificate)
        .map_err(|_| KubeconfigFault::NoCertificate("client-certificate"))?;
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| KubeconfigFault::UnreadableKey)?;
    let key =
        aws_lc_rs::sign::any_supported_type(&key).map_err(|_| KubeconfigFault::UnsupportedKey)?;
    // A certificate of any version has the public key in it, in this same encoding.
    match key.public_key() {
        Some(public) if memchr::memmem::find(&certificate, &public).is_none() => {
            Err(KubeconfigFault::WrongKey)
        }
        _ => Ok(()),
    }
}

#[derive(Debug)]
struct OpaqueKeys;

impl KeyProvider for OpaqueKeys {
    fn load_private_key(
        &self,
        key: PrivateKeyDer<'static>,
    ) -> Result<Arc<dyn SigningKey>, rustls::Error> {
        Ok(Arc::new(OpaqueKey(aws_lc_rs::sign::any_supported_type(&key)?)))
    }
}

/// A key that signs, and does not tell its public half.
#[derive(Debug)]
struct OpaqueKey(Arc<dyn SigningKey>);

impl SigningKey for OpaqueKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        self.0.choose_scheme(offered)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.0.algorithm()
    }
}
