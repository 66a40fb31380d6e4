-- The provisioner's only privileges are to call these functions and to read counterfoil.leases. The functions manage
-- only the roles that they created, and grant only the scopes that an administrator has listed.

CREATE SCHEMA IF NOT EXISTS counterfoil;

-- The schema's owner could replace the tables that the functions read, so the owner must be a superuser.
DO $$ BEGIN
  IF NOT (SELECT rolsuper FROM pg_roles r JOIN pg_namespace n ON n.nspowner = r.oid WHERE nspname = 'counterfoil') THEN
    RAISE 'a superuser must own the schema counterfoil, and run this script';
  END IF;
END $$;

-- The roles that grant_scope may grant.
CREATE TABLE IF NOT EXISTS counterfoil.scopes (role name PRIMARY KEY);

-- One row for each role that create_login has created. scope is NULL until grant_scope sets it.
CREATE TABLE IF NOT EXISTS counterfoil.leases (
  role name PRIMARY KEY,
  broker text NOT NULL,
  scope name,
  expires timestamptz NOT NULL
);

CREATE OR REPLACE FUNCTION counterfoil.version() RETURNS integer LANGUAGE sql AS 'SELECT 1';

-- Fails unless scope_name is listed, and is not a direct or indirect member of a role that can log in or that has
-- privileges over roles, server files or other sessions.
CREATE OR REPLACE FUNCTION counterfoil.check_scope(scope_name name) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  unsafe name;
BEGIN
  PERFORM FROM counterfoil.scopes WHERE role = scope_name;
  IF NOT FOUND THEN
    RAISE insufficient_privilege USING MESSAGE = format('%I is not listed as a scope', scope_name),
      HINT = 'run the script from `counterfoil broker install` again';
  END IF;
  SELECT rolname INTO unsafe FROM pg_authid
  WHERE (rolsuper OR rolcreaterole OR rolcreatedb OR rolreplication OR rolcanlogin
      OR rolname IN ('pg_execute_server_program', 'pg_read_server_files', 'pg_write_server_files',
        'pg_write_all_data', 'pg_signal_backend'))
    AND pg_has_role(scope_name, oid, 'MEMBER');
  IF FOUND THEN
    RAISE insufficient_privilege USING MESSAGE = format('the scope %I can act as %I', scope_name, unsafe),
      HINT = 'a scope must be a NOLOGIN role with ordinary grants';
  END IF;
END $$;

-- Returns the end of a lease that starts now. A lease lasts at most three hours.
CREATE OR REPLACE FUNCTION counterfoil.expiry(seconds double precision) RETURNS timestamptz
LANGUAGE sql SET search_path = pg_catalog, pg_temp
AS 'SELECT clock_timestamp() + make_interval(secs => least(seconds, 3 * 3600))';

-- Creates role_name as a login with no privileges. It takes a SCRAM verifier, so no password reaches the server's log.
CREATE OR REPLACE FUNCTION counterfoil.create_login(role_name name, verifier text, broker_name text, seconds double precision)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  until timestamptz := counterfoil.expiry(seconds);
BEGIN
  IF NOT (role_name ~ '^counterfoil_[0-9a-f]{24}$' AND starts_with(verifier, 'SCRAM-SHA-256$')) THEN
    RAISE insufficient_privilege USING MESSAGE = 'role_name must be a leased role''s name, and verifier a SCRAM verifier';
  END IF;
  INSERT INTO counterfoil.leases VALUES (role_name, broker_name, NULL, until);
  EXECUTE format('CREATE ROLE %I LOGIN PASSWORD %L VALID UNTIL %L CONNECTION LIMIT 1 IN ROLE counterfoil_leased',
    role_name, verifier, until);
END $$;

-- Grants scope_name to role_name, at most once. Membership changes no table's catalog row, so concurrent grants cannot
-- conflict. Unless may_log_in, the role loses LOGIN in the same transaction, so its open session is its last. It also
-- becomes NOINHERIT, so it has the scope's privileges only after SET ROLE, and row security sees the scope's role.
CREATE OR REPLACE FUNCTION counterfoil.grant_scope(role_name name, scope_name name, seconds double precision, may_log_in boolean)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  until timestamptz := counterfoil.expiry(seconds);
BEGIN
  PERFORM counterfoil.check_scope(scope_name);
  UPDATE counterfoil.leases SET scope = scope_name, expires = until
  WHERE role = role_name AND scope IS NULL AND expires > clock_timestamp();
  IF NOT FOUND THEN
    RAISE insufficient_privilege USING MESSAGE = format('%I is not an unused lease', role_name);
  END IF;
  EXECUTE format('ALTER ROLE %I %s VALID UNTIL %L', role_name,
    CASE WHEN may_log_in THEN 'CONNECTION LIMIT 8' ELSE 'NOLOGIN NOINHERIT PASSWORD NULL' END, until);
  EXECUTE format('GRANT %I TO %I', scope_name, role_name);
END $$;

-- Terminates the sessions of role_id, which neither VALID UNTIL nor DROP ROLE does. A backend is listed under the role
-- that logged in, even after SET ROLE.
CREATE OR REPLACE FUNCTION counterfoil.end_sessions(role_id oid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM pg_terminate_backend(pid, 5000) FROM pg_stat_get_activity(NULL) WHERE usesysid = role_id;
END $$;

-- Revokes the login and the scope of role_name. The broker calls this in a transaction of its own, so that it takes
-- effect even if drop_login then fails.
CREATE OR REPLACE FUNCTION counterfoil.disable_login(role_name name) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '5s' AS $$
DECLARE
  lease counterfoil.leases;
  role_id oid;
BEGIN
  UPDATE counterfoil.leases SET expires = '-infinity' WHERE role = role_name AND expires > '-infinity'
  RETURNING * INTO lease;
  SELECT oid INTO role_id FROM pg_authid WHERE rolname = lease.role;
  IF FOUND THEN
    -- Terminate the sessions first, because an open transaction may hold a lock on the role's catalog row.
    PERFORM counterfoil.end_sessions(role_id);
    EXECUTE format('ALTER ROLE %I NOLOGIN PASSWORD NULL', role_name);
    IF EXISTS (SELECT FROM pg_authid WHERE rolname = lease.scope) THEN
      EXECUTE format('REVOKE %I FROM %I', lease.scope, role_name);
    END IF;
  END IF;
END $$;

-- Drops role_name and its lease, and succeeds if they no longer exist. The scope's role takes over the role's objects.
CREATE OR REPLACE FUNCTION counterfoil.drop_login(role_name name) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '5s' AS $$
DECLARE
  lease counterfoil.leases;
  role_id oid;
BEGIN
  DELETE FROM counterfoil.leases WHERE role = role_name RETURNING * INTO lease;
  SELECT oid INTO role_id FROM pg_authid WHERE rolname = lease.role;
  IF NOT FOUND THEN
    RETURN;
  END IF;
  PERFORM counterfoil.end_sessions(role_id);
  BEGIN
    EXECUTE format('DROP ROLE %I', role_name);
  EXCEPTION WHEN dependent_objects_still_exist THEN
    IF lease.scope IS NOT NULL THEN
      EXECUTE format('REASSIGN OWNED BY %I TO %I', role_name, lease.scope);
    END IF;
    EXECUTE format('DROP OWNED BY %I', role_name);
    EXECUTE format('DROP ROLE %I', role_name);
  END;
END $$;

-- Revoke whatever default privileges have granted on these objects to other roles.
DO $$
DECLARE
  grantee text;
BEGIN
  FOR grantee IN
    SELECT 'PUBLIC' UNION SELECT acl.grantee::regrole::text
    FROM (
      SELECT relacl, relowner FROM pg_class WHERE relnamespace = 'counterfoil'::regnamespace
      UNION ALL SELECT proacl, proowner FROM pg_proc WHERE pronamespace = 'counterfoil'::regnamespace
      UNION ALL SELECT nspacl, nspowner FROM pg_namespace WHERE nspname = 'counterfoil'
    ) AS object (rights, owner), aclexplode(rights) AS acl
    WHERE acl.grantee NOT IN (0, owner)
  LOOP
    EXECUTE format('REVOKE ALL ON SCHEMA counterfoil FROM %1$s; REVOKE ALL ON ALL TABLES IN SCHEMA counterfoil FROM %1$s;
      REVOKE ALL ON ALL FUNCTIONS IN SCHEMA counterfoil FROM %1$s', grantee);
  END LOOP;
END $$;

-- Every leased role is a member of counterfoil_leased, which pg_hba.conf can match. Its only privilege is CONNECT.
DO $$ BEGIN
  IF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = 'counterfoil_leased') THEN
    CREATE ROLE counterfoil_leased;
  END IF;
END $$;
