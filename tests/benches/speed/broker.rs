//! Brokered statements, each with its mint, redemption and receipts, compared with leasing a role manually.
//!
//! PostgreSQL has its default settings, with SCRAM over loopback TCP. The log has one replica.

use std::{
    thread,
    time::{Duration, Instant},
};

use counterfoil_broker::postgres::server::ServerEndpoint;
use counterfoil_tests::{
    broker::{AgentConnection, BrokerFixture, BrokerProcess, build_sql_call, crash_loop},
    shard::RUNTIME,
};

use crate::{
    measure::{measure_median_duration, measure_medians, time_operation},
    report::{Measurement, format_milliseconds, format_rate, print_row, print_table_header},
};

const INSERT_SQL: &str = "INSERT INTO orders VALUES (1, 'bench')";
const WARM_UP_DURATION: Duration = Duration::from_millis(500);
const RUN_DURATION: Duration = Duration::from_secs(3);
const MIN_POOLED_RATE: f64 = 2300.0;
const COMMITS_PER_KILL: usize = 100;

pub fn run_section(lease_count: usize) {
    print_table_header("The broker");
    report_statements();
    let fixture = BrokerFixture::start_with(1, &[]);
    let (duration, kill_count) = time_operation(|| crash_loop::run_crash_loop(&fixture, lease_count, COMMITS_PER_KILL));
    print_row(
        format!("{lease_count} leases, with the broker killed {kill_count} times"),
        format!("no role or session left; the log matches the table; {} s", duration.as_secs()),
    );
}

/// Measures statements under leased roles and on pooled connections.
pub fn report_statements() {
    let fixture = BrokerFixture::start_with(1, &[]);
    let broker = fixture.start_broker("a");
    for client_count in [1, 8] {
        let [brokered_rate, manual_rate] = measure_medians(|| {
            let brokered_rate = measure_brokered_rate(&broker, client_count, "own", INSERT_SQL);
            [brokered_rate, measure_manual_rate(&fixture, client_count)]
        });
        print_row(
            format!("effect under its own role, {client_count} at once"),
            Measurement::from_comparison(brokered_rate, "by hand at", manual_rate, 1.4),
        );
    }
    let measure_pooled_rate = |client_count, scope, statement| {
        let [rate] = measure_medians(|| [measure_brokered_rate(&broker, client_count, scope, statement)]);
        rate
    };
    print_row("pooled write, 1 at once", format_rate(measure_pooled_rate(1, "write", INSERT_SQL)));
    let write_rate = measure_pooled_rate(128, "write", INSERT_SQL);
    print_row("pooled write, 128 at once", Measurement::from_rate(write_rate, MIN_POOLED_RATE));
    let read_rate = measure_pooled_rate(128, "read", "SELECT 1");
    print_row("pooled read, 128 at once", Measurement::from_rate(read_rate, MIN_POOLED_RATE));
    let latency = measure_median_duration(51, || broker.run_cli(&["sql", "shop/write", INSERT_SQL]).expect_success());
    print_row("`sql`, pooled", format_milliseconds(latency));
    broker.stop();
}

fn measure_brokered_rate(broker: &BrokerProcess, client_count: usize, scope: &str, statement: &str) -> f64 {
    measure_concurrent_rate(client_count, || {
        let mut connection = AgentConnection::connect(&broker.socket).expect("connect to the broker's socket");
        let call = build_sql_call(scope, statement).to_string();
        move || {
            connection.send_call(&call);
            let reply = connection.read_final_reply();
            assert!(reply["row_count"] == 1 && reply["receipt"].is_string(), "unexpected reply: {reply}");
        }
    })
}

/// Each operation creates a role and grants it access, connects with SCRAM, runs one statement, and drops the role.
fn measure_manual_rate(fixture: &BrokerFixture, client_count: usize) -> f64 {
    let server = &ServerEndpoint {
        host: "127.0.0.1".into(),
        port: fixture.postgres.port,
        dbname: "postgres".into(),
        tls: None,
        ca_pem: None,
    };
    let generate_identifier = || format!("r{:x}", rand::random::<u128>());
    measure_concurrent_rate(client_count, || {
        let mut admin_session =
            RUNTIME.block_on(server.connect("postgres", &fixture.postgres.password)).expect("connect as the superuser");
        move || {
            let role = generate_identifier();
            let password = generate_identifier();
            RUNTIME.block_on(async {
                let create_sql = format!("CREATE ROLE {role} LOGIN PASSWORD '{password}'; GRANT shop_write TO {role}");
                admin_session.run_script(&create_sql).await.expect("create the role");
                let mut session = server.connect(&role, &password).await.expect("connect as the role");
                session.run_script(INSERT_SQL).await.expect("insert a row");
                drop(session);
                admin_session.run_script(&format!("DROP ROLE {role}")).await.expect("drop the role");
            });
        }
    })
}

/// Runs `client_count` threads, each of which repeats the operation that `create_operation` returns for it. Returns the
/// total operations per second after the warm-up.
fn measure_concurrent_rate<F: FnMut()>(client_count: usize, create_operation: impl Fn() -> F + Sync) -> f64 {
    let start = Instant::now();
    let run_client = || {
        let mut run_operation = create_operation();
        let mut operation_count = 0;
        loop {
            run_operation();
            let elapsed = start.elapsed();
            if elapsed >= WARM_UP_DURATION + RUN_DURATION {
                return operation_count;
            }
            if elapsed >= WARM_UP_DURATION {
                operation_count += 1;
            }
        }
    };
    let total_count: usize = thread::scope(|scope| {
        let clients: Vec<_> = (0..client_count).map(|_| scope.spawn(run_client)).collect();
        clients.into_iter().map(|client| client.join().expect("a client thread does not panic")).sum()
    });
    total_count as f64 / RUN_DURATION.as_secs_f64()
}
