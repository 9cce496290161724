//! One request on its way: logged before it is sent, and settled however it ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::Result;
use diagnostic::Report;
use http::{Request, Response};
use hyper::body::Incoming;
use store::Spending;
use store::audit::{self, Completion, Kind};
use tokio::net::TcpStream;
use wire::conversation::Usage;

use super::meter::{self, Estimate, Reservation};
use super::{Admitted, Denial, Gate};
use crate::Upstream;
use crate::policy::place::Origin;
use crate::upstream::{Body, PrivateAddress, Reach};

/// What an admitted request turned out to involve.
#[derive(Default)]
pub(crate) struct Purpose<'a> {
    pub(crate) secrets: Vec<String>,
    pub(crate) model: Option<&'a Estimate>,
    /// Whatever its method, it only asks, as counting tokens does.
    pub(crate) is_free: bool,
    pub(crate) detail: Option<String>,
}

pub(crate) struct Ticket {
    gate: Gate,
    number: i64,
    request: audit::Request,
    origin: Origin,
    upstream: Upstream,
    reach: Reach,
    began: Instant,
    reservation: Option<Reservation>,
    used: Option<(Usage, Option<f64>)>,
    pub(crate) completion: Completion,
    /// The request's body goes its own way, and counts itself here.
    pub(crate) sent_bytes: Arc<AtomicU64>,
}

impl Gate {
    /// Applies the limits that processes share, and logs the request. A denial is already logged.
    pub(crate) fn issue(&self, admitted: &Admitted, purpose: Purpose<'_>) -> Result<Ticket, Denial> {
        let mut request =
            audit::Request { secrets: purpose.secrets, detail: purpose.detail, ..admitted.describe() };
        request.kind =
            purpose.model.map_or(if purpose.is_free { Kind::Read } else { request.kind }, |_| Kind::Model);
        let state = self.state();
        let store = &state.store;
        let issued = store.atomically(|| {
            for (name, rate) in request
                .secrets
                .iter()
                .filter_map(|name| Some((name, admitted.policy.secrets.get(name)?.rate?)))
            {
                if let Some(wait) = store.use_secret(name, rate.requests, rate.period)? {
                    let reason = format!(
                        "the secret {name} has reached its limit of {}; try again in {} s",
                        String::from(rate),
                        wait.as_secs() + 1
                    );
                    return Ok(Err(Denial { retry_after: Some(wait), ..Denial::new(reason) }));
                }
            }
            let reservation = match purpose
                .model
                .map(|estimate| self.reserve(store, estimate, &state.last_usage))
                .transpose()?
                .transpose()
            {
                Ok(reservation) => reservation,
                Err(denial) => return Ok(Err(denial)),
            };
            Ok(Ok((store.audit(&self.0.session, &request)?, reservation)))
        });
        // What cannot be taken back must be on the record even after a power cut.
        let issued = issued.and_then(|issued| {
            if request.kind == Kind::Write { store.sync().map(|()| issued) } else { Ok(issued) }
        });
        let upstream = state.upstream.0.clone();
        drop(state);
        let (number, reservation) = issued
            .unwrap_or_else(|error| Err(error.into()))
            .map_err(|denial| self.log_denial(request.clone(), denial))?;
        Ok(Ticket {
            gate: self.clone(),
            number,
            request,
            origin: admitted.access.origin.clone(),
            upstream,
            reach: admitted.reach,
            began: Instant::now(),
            reservation,
            used: None,
            completion: Completion::default(),
            sent_bytes: Arc::default(),
        })
    }
}

impl Ticket {
    pub(crate) async fn send(&mut self, request: Request<Body>) -> Result<Response<Incoming>> {
        let response = self.upstream.send(request, self.reach).await?;
        self.completion.status = Some(response.status().as_u16());
        Ok(response)
    }

    pub(crate) async fn connect(&mut self) -> Result<TcpStream> {
        self.upstream.connect(&self.origin, self.reach).await
    }

    pub(crate) async fn checked_address(&mut self) -> Result<std::net::IpAddr> {
        self.upstream.checked_address(&self.origin, self.reach).await
    }

    /// Records a failure. One that is really the gate's refusal comes back as a denial.
    pub(crate) fn fail(&mut self, error: &anyhow::Error) -> Option<Denial> {
        if let Some(PrivateAddress(host)) = error.chain().find_map(|cause| cause.downcast_ref()) {
            return Some(self.deny(Denial::private(host)));
        }
        let mut summary = Report::of(error).summary();
        self.gate.scrub(&mut summary);
        self.completion.error = Some(summary);
        None
    }

    /// For what only shows once the request is under way.
    pub(crate) fn deny(&mut self, denial: Denial) -> Denial {
        let mut state = self.gate.state();
        self.request = state.note_denial(self.request.clone(), &denial);
        let _ = state.store.amend(self.number, &self.request);
        self.completion.error = Some("denied".into());
        denial
    }

    pub(crate) fn describe(&mut self, detail: String) -> Result<()> {
        self.request.detail = Some(detail);
        self.gate.state().store.amend(self.number, &self.request)
    }

    pub(crate) fn meter(&mut self, usage: Usage, cost: Option<f64>) {
        self.used = Some((usage, cost));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.gate.state();
        let mut completion = std::mem::take(&mut self.completion);
        completion.sent_bytes = self.sent_bytes.load(Ordering::Relaxed);
        completion.milliseconds = self.began.elapsed().as_millis() as u64;
        // A reply that broke off, or that nobody waited for, is paid for all the same.
        let was_served = completion.status.map_or(completion.error.is_none(), |status| status < 300);
        let settlement = self.reservation.as_ref().map(|reservation| match self.used {
            Some((usage, cost)) => (reservation, meter::spending(&usage, cost), cost.is_some()),
            None if was_served => (reservation, reservation.amount, reservation.is_priced),
            None => (reservation, Spending::default(), false),
        });
        state.last_usage = self.used.map_or(state.last_usage, |(usage, _)| usage);
        let store = &state.store;
        // If this fails, the reservation stands, which errs on the side of spending less.
        let _ = store.atomically(|| {
            if let Some((reservation, used, is_priced)) = settlement {
                reservation.settle(store, used)?;
                (completion.tokens, completion.cost) =
                    (Some(used.tokens.unsigned_abs()), is_priced.then_some(used.cost));
                completion.cost.map_or(Ok(()), |cost| store.add_cost(&self.gate.0.session, cost))?;
            }
            store.complete(self.number, &completion)
        });
    }
}
