//! A certificate authority for one sandbox. It is made at the start, and lives only in memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;

use crate::policy::Host;
use crate::upstream::cryptography;

const CACHED_HOSTS: usize = 256;

pub(super) struct Authority {
    pub(super) certificate: String,
    issuer: Issuer<'static, KeyPair>,
    issued: Mutex<HashMap<Host, Arc<ServerConfig>>>,
}

impl Authority {
    pub(super) fn new() -> Result<Self> {
        let (key, mut params) = (new_key()?, params("steading sandbox", Vec::new())?);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self {
            certificate: params.self_signed(&key)?.pem(),
            issuer: Issuer::new(params, key),
            issued: Mutex::default(),
        })
    }

    pub(super) fn settings_for(&self, host: &Host) -> Result<Arc<ServerConfig>> {
        let mut issued = self.issued.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(settings) = issued.get(host) {
            return Ok(settings.clone());
        }
        // Python 3.13 insists on the key identifier and the usages.
        let (key, mut params) = (new_key()?, params("steading broker", vec![host.bare()])?);
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![params.signed_by(&key, &self.issuer)?.into()];

        let builder =
            ServerConfig::builder_with_provider(cryptography()).with_safe_default_protocol_versions()?;
        let mut settings = builder
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        settings.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        if issued.len() >= CACHED_HOSTS {
            issued.clear();
        }
        Ok(issued.entry(host.clone()).or_insert(Arc::new(settings)).clone())
    }
}

/// Valid for decades either way: a guest's clock can be far off, and the key dies with the sandbox anyway.
fn params(name: &str, hosts: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) =
        (rcgen::date_time_ymd(1970, 1, 1), rcgen::date_time_ymd(2099, 1, 1));
    Ok(params)
}

/// Every client takes P-256, and it is many times quicker than the larger curves.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}
