import django.db.models.deletion
import django.utils.timezone
import portal.jobs.models
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('accounts', '0001_initial'),
        ('inventory', '0001_initial'),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name='Job',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('given_name', models.CharField(blank=True, max_length=200)),
                ('stored_resources', models.JSONField()),
                ('stored_payload', models.JSONField()),
                ('share_with_team', models.BooleanField(default=False)),
                ('idempotency_key', models.CharField(blank=True, max_length=255)),
                ('request_digest', models.CharField(blank=True, max_length=64)),
                ('cancel_requested_at', models.DateTimeField(null=True)),
                ('state', models.CharField(choices=[('queued', 'Queued'), ('starting', 'Starting'), ('running', 'Running'), ('stopping', 'Stopping'), ('succeeded', 'Succeeded'), ('failed', 'Failed'), ('cancelled', 'Cancelled')], default='queued', max_length=16)),
                ('reason_code', models.CharField(max_length=32)),
                ('reason_text', models.TextField()),
                ('reason_detail', models.TextField(blank=True)),
                ('exit_code', models.IntegerField(null=True)),
                ('submitted_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('started_at', models.DateTimeField(null=True)),
                ('ended_at', models.DateTimeField(null=True)),
                ('not_before', models.DateTimeField(null=True)),
                ('cancelled_by', models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='+', to=settings.AUTH_USER_MODEL)),
                ('owner', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='jobs', to=settings.AUTH_USER_MODEL)),
                ('team', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='jobs', to='accounts.team')),
            ],
            options={
                'ordering': ('-id',),
            },
        ),
        migrations.CreateModel(
            name='Attempt',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('number', models.PositiveIntegerField()),
                ('master_address', models.CharField(max_length=128)),
                ('master_port', models.PositiveIntegerField()),
                ('placed_at', models.DateTimeField()),
                ('started_at', models.DateTimeField(null=True)),
                ('stop_requested_at', models.DateTimeField(null=True)),
                ('ended_at', models.DateTimeField(null=True)),
                ('outcome', models.CharField(choices=[('succeeded', 'Succeeded'), ('failed', 'Failed'), ('cancelled', 'Cancelled'), ('timed_out', 'Timed Out'), ('launch_failed', 'Launch Failed'), ('lost', 'Lost')], max_length=16, null=True)),
                ('exit_code', models.IntegerField(null=True)),
                ('job', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='attempts', to='jobs.job')),
            ],
            options={
                'ordering': ('job_id', 'number'),
            },
        ),
        migrations.CreateModel(
            name='JobEvent',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('at', models.DateTimeField()),
                ('state', models.CharField(blank=True, choices=[('queued', 'Queued'), ('starting', 'Starting'), ('running', 'Running'), ('stopping', 'Stopping'), ('succeeded', 'Succeeded'), ('failed', 'Failed'), ('cancelled', 'Cancelled')], max_length=16)),
                ('text', models.TextField()),
                ('detail', models.TextField(blank=True)),
                ('job', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='events', to='jobs.job')),
            ],
            options={
                'ordering': ('id',),
            },
        ),
        migrations.CreateModel(
            name='Worker',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('key', models.CharField(default=portal.jobs.models.new_worker_key, max_length=32, unique=True)),
                ('rank', models.PositiveIntegerField()),
                ('cpus', models.PositiveIntegerField()),
                ('memory_mib', models.PositiveIntegerField()),
                ('released_at', models.DateTimeField(null=True)),
                ('started_at', models.DateTimeField(null=True)),
                ('ending_at', models.DateTimeField(null=True)),
                ('ended_at', models.DateTimeField(null=True)),
                ('cause', models.CharField(blank=True, max_length=16)),
                ('exit_code', models.IntegerField(null=True)),
                ('detail', models.TextField(blank=True)),
                ('attempt', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='workers', to='jobs.attempt')),
                ('node', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='workers', to='inventory.node')),
            ],
            options={
                'ordering': ('attempt_id', 'rank'),
            },
        ),
        migrations.CreateModel(
            name='GpuClaim',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('started_at', models.DateTimeField()),
                ('ended_at', models.DateTimeField(null=True)),
                ('closed_at', models.DateTimeField(db_index=True, null=True)),
                ('gpu', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='claims', to='inventory.gpu')),
                ('worker', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='claims', to='jobs.worker')),
            ],
            options={
                'ordering': ('id',),
            },
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(fields=['state', 'id'], name='jobs_job_state_a1d52a_idx'),
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(fields=['owner', 'id'], name='jobs_job_owner_i_5471ac_idx'),
        ),
        migrations.AddConstraint(
            model_name='job',
            constraint=models.UniqueConstraint(condition=models.Q(('idempotency_key', ''), _negated=True), fields=('owner', 'idempotency_key'), name='one_job_a_key'),
        ),
        migrations.AddConstraint(
            model_name='attempt',
            constraint=models.UniqueConstraint(fields=('job', 'number'), name='one_attempt_a_number'),
        ),
        migrations.AddConstraint(
            model_name='attempt',
            constraint=models.UniqueConstraint(condition=models.Q(('ended_at', None)), fields=('job',), name='one_open_attempt'),
        ),
        migrations.AddConstraint(
            model_name='attempt',
            constraint=models.UniqueConstraint(condition=models.Q(('ended_at', None)), fields=('master_address', 'master_port'), name='one_attempt_a_port'),
        ),
        migrations.AddIndex(
            model_name='worker',
            index=models.Index(condition=models.Q(('ended_at', None)), fields=['node'], name='workers_not_ended'),
        ),
        migrations.AddIndex(
            model_name='worker',
            index=models.Index(condition=models.Q(('released_at', None)), fields=['attempt'], name='workers_not_released'),
        ),
        migrations.AddConstraint(
            model_name='worker',
            constraint=models.UniqueConstraint(fields=('attempt', 'rank'), name='one_worker_a_rank'),
        ),
        migrations.AddConstraint(
            model_name='gpuclaim',
            constraint=models.UniqueConstraint(condition=models.Q(('ended_at', None)), fields=('gpu',), name='one_open_claim'),
        ),
    ]
