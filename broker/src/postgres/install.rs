//! The script that prepares a database for the broker.

use itertools::Itertools;
use postgres_protocol::{
    escape::{escape_identifier, escape_literal},
    password::scram_sha_256,
};

use crate::config::DatabaseConfig;

/// Returns the SQL that a superuser runs in the database, to create the provisioner and its functions.
///
/// The script is idempotent, and replaces the list of grantable roles with `scope_roles`. It contains a SCRAM verifier
/// of the provisioner's `password`, not the password itself.
pub fn build_install_script<'a>(
    config: &DatabaseConfig,
    password: &str,
    scope_roles: impl Iterator<Item = &'a str>,
) -> String {
    let user = escape_identifier(&config.user);
    let user_literal = escape_literal(&config.user);
    let database = escape_identifier(&config.dbname);
    let database_literal = escape_literal(&config.dbname);
    let verifier = escape_literal(&scram_sha_256(password.as_bytes()));
    let scope_literals = scope_roles.map(escape_literal).join(", ");
    let create_provisioner = escape_literal(&format!(
        "BEGIN
  IF current_database() <> {database_literal} THEN RAISE 'run this in the database %', {database_literal}; END IF;
  IF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = {user_literal}) THEN CREATE ROLE {user}; END IF;
  IF (SELECT rolsuper OR rolcreaterole FROM pg_roles WHERE rolname = {user_literal}) THEN
    RAISE '% is an administrator; give the broker a user of its own', {user_literal};
  END IF;
END"
    ));
    let functions = include_str!("install.sql");
    format!(
        "BEGIN;
SET LOCAL search_path = pg_catalog, pg_temp;
SET LOCAL client_min_messages = warning;
DO {create_provisioner};

{functions}
ALTER ROLE {user} LOGIN PASSWORD {verifier};
GRANT CONNECT ON DATABASE {database} TO {user}, counterfoil_leased;
GRANT USAGE ON SCHEMA counterfoil TO {user};
GRANT SELECT ON counterfoil.leases TO {user};
GRANT EXECUTE ON FUNCTION counterfoil.version, counterfoil.check_scope, counterfoil.create_login,
  counterfoil.grant_scope, counterfoil.disable_login, counterfoil.drop_login TO {user};

DELETE FROM counterfoil.scopes;
INSERT INTO counterfoil.scopes SELECT DISTINCT unnest(ARRAY[{scope_literals}]::name[]);
DO $$ BEGIN PERFORM counterfoil.check_scope(role) FROM counterfoil.scopes; END $$;
COMMIT;
"
    )
}
