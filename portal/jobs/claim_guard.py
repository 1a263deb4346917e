"""Triggers by which the database refuses open claims of more than a whole GPU.

No constraint can limit a sum. On SQLite, a migration that alters `GpuClaim` makes its table anew,
without the triggers, so it must end with `install`.
"""

from django.apps.registry import Apps
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

from scheduler.gpu_shares import WHOLE_GPU

REFUSAL = "open claims may not exceed a whole GPU"
_HELD = "(SELECT sum(share) FROM jobs_gpuclaim WHERE gpu_id = NEW.gpu_id AND ended_at IS NULL)"
_WRITES = {"claim_fits": "INSERT", "changed_claim_fits": "UPDATE OF gpu_id, share, ended_at"}

# SQLite has one writer at a time. In PostgreSQL, writers take turns by writing one row for the
# GPU, which holds at every isolation level. It is not the GPU's own row, since agents write that,
# and the tick reads all GPUs again when one has changed. The rows carry no data.
_INSTALL = {
    "sqlite": [
        f"""CREATE TRIGGER {name} AFTER {write} ON jobs_gpuclaim WHEN NEW.ended_at IS NULL
        BEGIN SELECT RAISE(ABORT, '{REFUSAL}') WHERE {_HELD} > {WHOLE_GPU}; END"""
        for name, write in _WRITES.items()
    ],
    "postgresql": [
        "CREATE TABLE jobs_gpuclaim_turn (gpu_id bigint PRIMARY KEY)",
        f"""CREATE FUNCTION jobs_gpuclaim_fits() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            INSERT INTO jobs_gpuclaim_turn VALUES (NEW.gpu_id)
                ON CONFLICT (gpu_id) DO UPDATE SET gpu_id = NEW.gpu_id;
            IF {_HELD} > {WHOLE_GPU} THEN
                RAISE check_violation USING MESSAGE = '{REFUSAL}';
            END IF;
            RETURN NULL;
        END $$""",
        *(
            f"""CREATE TRIGGER {name} AFTER {write} ON jobs_gpuclaim FOR EACH ROW
            WHEN (NEW.ended_at IS NULL) EXECUTE FUNCTION jobs_gpuclaim_fits()"""
            for name, write in _WRITES.items()
        ),
    ],
}
_REMOVE = {
    "sqlite": [f"DROP TRIGGER IF EXISTS {name}" for name in _WRITES],
    "postgresql": [
        "DROP FUNCTION IF EXISTS jobs_gpuclaim_fits CASCADE",
        "DROP TABLE IF EXISTS jobs_gpuclaim_turn",
    ],
}


def install(apps: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    remove(apps, editor)  # a restore drops the tables, but leaves the function
    for statement in _INSTALL[editor.connection.vendor]:
        editor.execute(statement)


def remove(apps: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    for statement in _REMOVE[editor.connection.vendor]:
        editor.execute(statement)
