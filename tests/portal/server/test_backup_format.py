from django.apps import apps
from django.db import connection
from django.db.backends.postgresql.base import DatabaseWrapper

from portal.server.backup import rows


def test_a_backup_has_every_table_and_knows_every_type_of_column(db):
    models, postgresql = (
        apps.get_models(include_auto_created=True),
        DatabaseWrapper({"OPTIONS": {}}),
    )
    tables = {model._meta.db_table for model in models}
    stored = set(connection.introspection.table_names()) - {"jobs_gpuclaim_turn"}  # only a lock
    assert stored == {*tables, "django_migrations"}
    fields = (field for model in models for field in rows.columns_of(model).values())
    assert {field.db_type(postgresql).partition("(")[0] for field in fields} <= set(rows.SELECTED)
