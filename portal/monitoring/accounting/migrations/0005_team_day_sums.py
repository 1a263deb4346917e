import django.db.models.deletion
from django.db import migrations, models


SUM_TEAMS = """
    INSERT INTO accounting_teamdaysum
        (day, team_id, gpu_type, is_provisional, held_ns, sampled_s, used_s, energy_j)
    SELECT day, team_id, gpu_type, is_provisional,
        SUM(held_ns), SUM(sampled_s), SUM(used_s), SUM(energy_j)
    FROM accounting_daysum GROUP BY day, team_id, gpu_type, is_provisional
"""


class Migration(migrations.Migration):

    dependencies = [
        ('accounting', '0004_shares'),
        ('accounts', '0007_job_defaults'),
    ]

    operations = [
        migrations.CreateModel(
            name='TeamDaySum',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('day', models.DateField()),
                ('gpu_type', models.CharField(max_length=128)),
                ('is_provisional', models.BooleanField(default=False)),
                ('held_ns', models.BigIntegerField(default=0)),
                ('sampled_s', models.FloatField(default=0)),
                ('used_s', models.FloatField(default=0)),
                ('energy_j', models.FloatField(null=True)),
                ('team', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.team')),
            ],
            options={
                'indexes': [models.Index(fields=['day'], name='team_sums_by_day')],
            },
        ),
        migrations.RunSQL(SUM_TEAMS, migrations.RunSQL.noop),
    ]
