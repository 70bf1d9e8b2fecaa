//! One request to a collector over OTLP/gRPC.

use std::{io, time::Duration};

use opentelemetry_proto::tonic::collector::logs::v1::{
    ExportLogsServiceRequest, logs_service_client::LogsServiceClient,
};
use tokio::runtime::Runtime;
use tonic::{
    Code, Extensions, Request, Status,
    codec::CompressionEncoding,
    metadata::MetadataMap,
    transport::{Channel, Endpoint},
};
use tonic_types::StatusExt;

use super::{Answer, Config, Transport, USER_AGENT};
use crate::errors::one_line;

pub struct Grpc {
    /// The connection has a runtime of its own, so that TLS and compression cost the event loop nothing.
    runtime: Runtime,
    endpoint: Endpoint,
    /// This is dropped after each failure, because a connection that has gone silent is not noticed otherwise.
    channel: Option<Channel>,
    headers: MetadataMap,
    timeout: Duration,
    gzip: bool,
}

impl Grpc {
    pub fn new(config: &Config, endpoint: Endpoint) -> io::Result<Self> {
        Ok(Self {
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            endpoint: endpoint.user_agent(USER_AGENT).map_err(io::Error::other)?,
            channel: None,
            headers: MetadataMap::from_headers(config.headers.clone()),
            timeout: config.timeout.unwrap_or(Duration::MAX),
            gzip: config.gzip,
        })
    }
}

impl Transport for Grpc {
    fn export(&mut self, request: ExportLogsServiceRequest) -> Answer {
        let _inside = self.runtime.enter();
        let channel = self.channel.take().unwrap_or_else(|| self.endpoint.connect_lazy());
        let mut client = LogsServiceClient::new(channel.clone());
        if self.gzip {
            client = client
                .send_compressed(CompressionEncoding::Gzip)
                .accept_compressed(CompressionEncoding::Gzip);
        }
        let export =
            client.export(Request::from_parts(self.headers.clone(), Extensions::new(), request));
        match self.runtime.block_on(tokio::time::timeout(self.timeout, export)) {
            Ok(Ok(response)) => {
                self.channel = Some(channel);
                let partial = response.into_inner().partial_success.unwrap_or_default();
                Answer::Accepted { rejected: partial.rejected_log_records.try_into().unwrap_or(0) }
            }
            Ok(Err(status)) => judge(&status),
            Err(_) => Answer::TryLater { why: "it did not answer in time".to_owned(), after: None },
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
    let (why, advice) = (
        format!("it answered with gRPC status {:?}", status.code()),
        status.get_details_retry_info(),
    );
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
        Answer::TryLater { why, after: advice.and_then(|it| it.retry_delay) }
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
