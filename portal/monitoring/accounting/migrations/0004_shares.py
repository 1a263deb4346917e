from django.db import migrations, models


def to_nanoseconds(apps, schema_editor):
    apps.get_model("accounting", "DaySum").objects.update(held_ns=models.F("held_ns") * 1000)


def to_microseconds(apps, schema_editor):
    sums = apps.get_model("accounting", "DaySum").objects
    sums.filter(is_provisional=True).delete()
    sums.update(held_ns=models.F("held_ns") / 1000)


class Migration(migrations.Migration):
    dependencies = [("accounting", "0003_day_sums")]

    operations = [
        migrations.RemoveConstraint(model_name="daysum", name="one_day_sum"),
        migrations.RenameField(model_name="daysum", old_name="held_us", new_name="held_ns"),
        migrations.AddField(
            model_name="daysum", name="is_provisional", field=models.BooleanField(default=False)
        ),
        migrations.AddField(
            model_name="summed", name="provisional_at", field=models.DateTimeField(null=True)
        ),
        migrations.RunPython(to_nanoseconds, to_microseconds),
        migrations.AddIndex(
            model_name="daysum",
            index=models.Index(
                condition=models.Q(("is_provisional", True)),
                fields=["day"],
                name="provisional_sums",
            ),
        ),
        migrations.AddConstraint(
            model_name="daysum",
            constraint=models.UniqueConstraint(
                fields=("day", "team", "owner", "gpu_type", "is_provisional"), name="one_day_sum"
            ),
        ),
    ]
