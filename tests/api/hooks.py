"""Schemathesis hooks for the API rules that the OpenAPI document cannot express."""

import os
import re

import schemathesis

# Patterns for the `detail` of 400 responses to requests that satisfy their JSON Schema. All have the code
# `invalid_request`, so only the text distinguishes them from a constraint that the document lacks.
VALIDATION_ERROR_PATTERNS = [
    # String fields that have their own grammar, checksum or signature.
    "not a valid (record|signed note|signature line|tile path|time|.*key)",
    "is not a condition|before its operator|the operators are|is ambiguous or not a time|has no time zone",
    "8,192 bytes|not a cursor of this query|`destination`|`mac` must be|one sentence",
    "not the record of a ceremony|is not a directive",
    # Constraints that span several fields.
    "only once|is later than|give either group_by|at most 16 conditions|columns|neither as_of nor since",
    "an edit must change something|must not be blank|a new case needs a title",
    # JSON Schema's integers have no width, and include 1.0.
    "expected u(16|64)|too large to fit|as a `u64`",
]
EXPECTED_VALIDATION_ERROR = re.compile("|".join(VALIDATION_ERROR_PATTERNS))


def get_error_code(response):
    """Returns the `code` of a problem document, or None if `response` is not one."""
    try:
        return response.json()["code"]
    except (ValueError, KeyError, TypeError):
        return None


@schemathesis.hook
def before_call(context, case, kwargs):
    """Keeps requests away from the run's own token, whose revocation would make every later response a 401."""
    if case.path == "/v1/tokens/{name}" and case.path_parameters.get("name") in ("admin", os.environ["API_TOKEN_ID"]):
        case.path_parameters["name"] = "nobody"
    elif case.path == "/v1/tokens" and isinstance(case.body, dict) and case.body.get("name") == "admin":
        case.body["name"] = "another"


@schemathesis.hook
def filter_failure(context, failure, case, response):
    """Returns False if `failure` reports a correct response, so that no check has to be disabled."""
    failure_type = type(failure).__name__
    if failure_type == "RejectedPositiveData":
        if response.status_code in (414, 431):
            return False
        code = get_error_code(response)
        # JSON Schema describes neither the lines of a bulk body, nor a key that an earlier request has used.
        if code in ("invalid_receipt", "idempotency_conflict"):
            return False
        if code != "invalid_request":
            return True
        detail = response.json()["detail"]
        # A plan that parses is still rejected if its fields conflict with each other or with the cluster's state.
        is_invalid_plan = case.path.endswith("/plan") and " at line " not in detail
        return not (is_invalid_plan or EXPECTED_VALIDATION_ERROR.search(detail))
    if failure_type == "AcceptedNegativeData":
        # serde also parses a struct from an array of its fields, and /v1/batch reports item errors in a 200.
        return not isinstance(case.body, list) or case.path == "/v1/receipts"
    if failure_type == "EnsureResourceAvailability":
        # This 404 is for a receipt that the edit links, not for the case.
        return "no receipt here has the id" not in response.text
    if failure_type == "ServerError":
        # Generated heads are indistinguishable from those of a replica that is ahead of this one.
        return get_error_code(response) != "behind"
    return True
