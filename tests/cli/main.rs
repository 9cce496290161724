//! The built executable, driven as a user would drive it, in real sandboxes.
#![allow(clippy::unwrap_used, reason = "a test's helpers fail the test")]

#[macro_use]
mod backends;

mod agent;
mod apply;
mod asking;
mod broker;
mod chat;
mod clients;
mod commits;
mod conformance;
mod context;
mod discord;
mod discord_mock;
mod durability;
mod faults;
mod github;
mod hooks;
mod hostile;
mod household;
mod images;
mod in_place;
mod isolation;
mod loop_checks;
mod loop_lives;
mod loops;
mod machines;
mod meter;
mod models;
mod named;
mod named_machines;
mod named_work;
mod oauth;
mod plans;
mod plugins;
mod provisions;
mod real_plugins;
mod real_vendors;
mod record;
mod residents;
mod rig;
mod secrets;
mod skills;
mod subagents;
mod telegram;
mod terminal;
mod toolchains;
mod vendors;
mod watcher;
mod weak_models;
mod web;
mod web_tools;
mod workspace;
