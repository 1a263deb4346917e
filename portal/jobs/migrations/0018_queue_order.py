import django.db.models.functions.comparison
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0007_job_defaults"),
        ("jobs", "0017_jobs_by_team"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                django.db.models.functions.comparison.Coalesce("queued_at", "submitted_at"),
                models.F("id"),
                condition=models.Q(("parent", None), ("state", "queued")),
                name="queue_order",
            ),
        ),
    ]
