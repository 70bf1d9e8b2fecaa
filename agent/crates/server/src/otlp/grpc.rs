//! One request to a collector over OTLP/gRPC.

use std::{io, time::Duration};

use mountscope_model::errors::one_line;
use opentelemetry_proto::tonic::collector::logs::v1::{
    ExportLogsServiceRequest, logs_service_client::LogsServiceClient,
};
use tokio::time::timeout;
use tonic::{
    Code, Extensions, Request, Status,
    codec::CompressionEncoding,
    metadata::MetadataMap,
    transport::{Channel, Endpoint},
};
use tonic_types::StatusExt;

use super::{Answer, Config, USER_AGENT, config::Compression, connector::Connector};

pub struct Grpc {
    endpoint: Endpoint,
    connector: Connector,
    /// This is dropped after each failure, because a connection that has gone silent is not noticed otherwise.
    channel: Option<Channel>,
    headers: MetadataMap,
    timeout: Duration,
    compression: Compression,
}

impl Grpc {
    pub fn new(config: Config) -> io::Result<Self> {
        Ok(Self {
            endpoint: Endpoint::from(config.url)
                .user_agent(USER_AGENT)
                .map_err(io::Error::other)?,
            connector: config.connector,
            channel: None,
            headers: MetadataMap::from_headers(config.headers),
            timeout: config.timeout.unwrap_or(Duration::MAX),
            compression: config.compression,
        })
    }

    pub async fn export(&mut self, logs: ExportLogsServiceRequest) -> Answer {
        let connect = || self.endpoint.connect_with_connector_lazy(self.connector.clone());
        let channel = self.channel.take().unwrap_or_else(connect);
        let mut client = LogsServiceClient::new(channel.clone());
        if self.compression == Compression::Gzip {
            client = client
                .send_compressed(CompressionEncoding::Gzip)
                .accept_compressed(CompressionEncoding::Gzip);
        }
        let request = Request::from_parts(self.headers.clone(), Extensions::new(), logs);
        match timeout(self.timeout, client.export(request)).await {
            Ok(Ok(response)) => {
                self.channel = Some(channel);
                let partial = response.into_inner().partial_success.unwrap_or_default();
                Answer::Accepted { rejected: partial.rejected_log_records.try_into().unwrap_or(0) }
            }
            Ok(Err(status)) => judge(&status),
            Err(_) => Answer::timed_out(),
        }
    }
}

fn judge(status: &Status) -> Answer {
    // Only a status that was made here, from an error of the connection, has a source.
    if let Some(cause) = std::error::Error::source(status) {
        return Answer::TryLater {
            why: format!("gRPC has failed: {}", one_line(cause)),
            after: None,
        };
    }
    let why = format!("it answered with gRPC status {:?}", status.code());
    let advice = status.get_details_retry_info();
    // The specification allows a retry for these alone.
    let may_retry = match status.code() {
        Code::Cancelled
        | Code::DeadlineExceeded
        | Code::Aborted
        | Code::OutOfRange
        | Code::Unavailable
        | Code::DataLoss => true,
        Code::ResourceExhausted => advice.is_some(),
        _ => false,
    };
    if may_retry {
        Answer::TryLater { why, after: advice.and_then(|advice| advice.retry_delay) }
    } else {
        Answer::Refused { why }
    }
}

#[cfg(test)]
mod tests {
    use tonic_types::ErrorDetails;

    use super::{Answer, Code, Duration, Status, StatusExt, judge};

    #[test]
    fn an_exhausted_collector_is_tried_again_only_if_it_says_when() {
        let delay = Some(Duration::from_secs(7));
        let advised = Status::with_error_details(
            Code::ResourceExhausted,
            "",
            ErrorDetails::with_retry_info(delay),
        );
        assert!(matches!(judge(&advised), Answer::TryLater { after, .. } if after == delay));
        assert!(matches!(judge(&Status::resource_exhausted("")), Answer::Refused { .. }));
        assert!(matches!(judge(&Status::unavailable("")), Answer::TryLater { after: None, .. }));
        assert!(matches!(judge(&Status::unauthenticated("")), Answer::Refused { .. }));
    }
}
