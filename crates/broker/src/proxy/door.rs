//! A port in a sandbox at which a vendor's agent finds its model. Its bytes pass unchanged, but for the credential.
//! It covers inference and token counting; all else that a provider does needs a rule.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::body::{Body as _, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use wire::link;

use super::exchange::{Download, MODEL_REQUEST_BYTES, pass_head};
use super::{REQUESTS, body, denied, failed, head, plain, serve};
use crate::gate::{Estimate, Purpose};
use crate::model::{Endpoint, Errand, Failure, FailureKind, Tap, reach};
use crate::upstream::{Body, whole_body};
use crate::{Denial, Gate, Setback};

const RESPONSE_BYTES: u64 = 1 << 30;
const ERROR_BYTES: usize = 256 << 10;
/// Keys or tokens, for one request.
const CREDENTIALS_TRIED: usize = 8;
/// For a key whose limit has no stated end.
const REST: Duration = Duration::from_secs(1);

/// Serves the connections until the link closes. Dropping it ends them.
pub async fn serve_door(gate: Gate, endpoint: Arc<Endpoint>, mut incoming: link::Incoming) {
    let (requests, mut connections) = (Arc::new(Semaphore::new(REQUESTS)), JoinSet::new());
    while let Some(stream) = incoming.next().await {
        while connections.try_join_next().is_some() {}
        let (gate, endpoint) = (gate.clone(), endpoint.clone());
        connections.spawn(serve(stream, requests.clone(), move |request, permit| {
            let (gate, endpoint) = (gate.clone(), endpoint.clone());
            async move { forward(&gate, &endpoint, request, permit).await }
        }));
    }
}

async fn forward(
    gate: &Gate,
    endpoint: &Endpoint,
    request: Request<Incoming>,
    permit: OwnedSemaphorePermit,
) -> Result<Response<Body>, Response<Body>> {
    let (mut head, body) = request.into_parts();
    let body = body::drained_if_dropped(body);
    if head::is_websocket(&head.headers) {
        return Err(plain(StatusCode::UPGRADE_REQUIRED, "a model is reached over HTTP here".into()));
    }
    // Clients ask this way whether anything is there.
    if head.method == Method::HEAD {
        return Ok(plain(StatusCode::OK, String::new()));
    }
    let ((url, errand), method) = (endpoint.route(&head.uri), head.method.to_string());
    let refuse = |reason| denied(gate.refuse(&method, &endpoint.name, &url, reason));
    head.uri = url.parse().map_err(|_| refuse("its path cannot be part of a URL"))?;
    head.headers.remove(header::HOST);
    let access = head::examine(None, &head, !body.is_end_stream()).map_err(refuse)?;
    let admitted = gate.admit_own(access, "the agent's model").map_err(denied)?;
    let deny = |denial: Denial| denied(gate.deny(&admitted, denial));
    let (content, _) =
        body::peek(body, MODEL_REQUEST_BYTES, |_| false).await.map_err(|error| deny(error.into()))?;

    let mut named = None;
    let beyond = match errand {
        Errand::Other => Some("this path".into()),
        _ if head.method != Method::POST => Some("this method".into()),
        _ => reach::check(endpoint.api, &content).map(|model| named = model).err(),
    };
    if let Some(what) = beyond.filter(|_| !admitted.policy.has_rule_for(&admitted.access)) {
        let reason =
            format!("an agent's model serves inference and token counting only, so {what} needs a rule");
        return Err(deny(Denial::new(reason).lifted_by_rule_for(&admitted.access)));
    }
    let inference = match errand {
        Errand::Inference(inference) => Some(inference),
        Errand::Free | Errand::Other => None,
    };
    if inference.is_some() && !endpoint.take_step() {
        let reason = "reached the limit of steps (--max-steps)";
        gate.note_setback(Some(Setback::OverBudget(reason.into())));
        return Err(final_answer(gate.deny(&admitted, Denial::new(reason))));
    }
    let estimate = inference.map(|inference| {
        let model = inference
            .model_in_path(&admitted.access)
            .or(named)
            .or_else(|| inference.model(&admitted.access, &content))
            .unwrap_or_default();
        Estimate::new(gate.tariffs().at(&endpoint.name, model), &content)
    });
    head::keep_end_to_end(&mut head.headers);
    head::ask_for_readable(&mut head.headers);
    (head.version, head.extensions) = Default::default();

    let mut tries = 1..;
    loop {
        let (credential, scrubber) =
            endpoint.sign(gate, &mut head.headers).await.map_err(|error| deny(error.into()))?;
        let purpose = Purpose {
            model: estimate.as_ref(),
            is_free: matches!(errand, Errand::Free),
            ..Purpose::default()
        };
        let mut ticket = gate.issue(&admitted, purpose).map_err(final_answer)?;
        ticket.sent_bytes.store(content.len() as u64, Ordering::Relaxed);
        let response = ticket.send(Request::from_parts(head.clone(), whole_body(content.clone()))).await;
        let (mut answer, mut body) = response
            .and_then(|response| pass_head(response, &scrubber, true))
            .map_err(|error| failed(&mut ticket, &error))?;
        let may_retry = tries.next() < Some(CREDENTIALS_TRIED);
        match answer.status() {
            StatusCode::UNAUTHORIZED
                if may_retry && credential.is_some_and(|used| endpoint.give_up(gate, used)) =>
            {
                continue;
            }
            StatusCode::TOO_MANY_REQUESTS if inference.is_some() => {
                let said;
                (said, body) = body::peek(body, ERROR_BYTES, |_| false)
                    .await
                    .map_err(|error| failed(&mut ticket, &error))?;
                let failure = Failure::from_response(
                    answer.status(),
                    answer.headers(),
                    &String::from_utf8_lossy(&said),
                );
                let stated = failure.retry_after.filter(|wait| !wait.is_zero());
                match endpoint.rest(stated.unwrap_or(REST)) {
                    Duration::ZERO if may_retry => continue,
                    _ if failure.kind != FailureKind::RateLimited => {}
                    wait => gate.note_setback(Some(Setback::Limited(stated.map(|_| wait)))),
                }
            }
            _ if inference.is_some() => gate.note_setback(None),
            _ => {}
        }
        let tap = inference.zip(estimate).filter(|_| answer.status().is_success());
        let tap = tap.map(|(inference, estimate)| Tap::new(inference, estimate));
        *answer.body_mut() =
            body::watched(body, Download::new(ticket, RESPONSE_BYTES, scrubber, tap, permit));
        return Ok(answer);
    }
}

/// For a denial that no further try would lift.
fn final_answer(denial: Denial) -> Response<Body> {
    let mut response = denied(denial);
    response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
    response
}
