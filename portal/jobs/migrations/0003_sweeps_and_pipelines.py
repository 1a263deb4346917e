import django.db.models.deletion
import django.utils.timezone
import portal.jobs.models
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('accounts', '0002_scheduling'),
        ('jobs', '0002_scheduling'),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name='Dependency',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('when', models.CharField(max_length=16)),
                ('delay_s', models.PositiveIntegerField(default=0)),
                ('met', models.BooleanField(null=True)),
            ],
            options={
                'ordering': ('id',),
            },
        ),
        migrations.CreateModel(
            name='Snapshot',
            fields=[
                ('id', models.CharField(default=portal.jobs.models.new_key, max_length=32, primary_key=True, serialize=False)),
                ('digest', models.CharField(db_index=True, max_length=64)),
                ('uploaded_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('size_bytes', models.BigIntegerField()),
                ('files', models.PositiveIntegerField()),
                ('commit', models.CharField(blank=True, max_length=64)),
                ('modified', models.BooleanField(default=False)),
            ],
        ),
        migrations.CreateModel(
            name='Sweep',
            fields=[
                ('job', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, primary_key=True, related_name='sweep', serialize=False, to='jobs.job')),
                ('indices', models.JSONField()),
                ('max_parallel', models.PositiveIntegerField(null=True)),
                ('grid', models.JSONField(default=list)),
                ('retry_key', models.CharField(blank=True, max_length=64)),
            ],
        ),
        migrations.CreateModel(
            name='Template',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', models.CharField(max_length=100)),
                ('description', models.CharField(blank=True, max_length=500)),
                ('spec', models.JSONField()),
                ('parameters', models.JSONField(default=list)),
            ],
            options={
                'ordering': ('name', 'id'),
            },
        ),
        migrations.AddField(
            model_name='job',
            name='hold',
            field=models.CharField(blank=True, choices=[('', 'None'), ('dependency', 'Dependency'), ('singleton', 'Singleton'), ('turn', 'Turn')], default='', max_length=16),
        ),
        migrations.AddField(
            model_name='job',
            name='is_sweep',
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name='job',
            name='parent',
            field=models.ForeignKey(db_index=False, null=True, on_delete=django.db.models.deletion.CASCADE, related_name='tasks', to='jobs.job'),
        ),
        migrations.AddField(
            model_name='job',
            name='reopened_at',
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name='job',
            name='task_index',
            field=models.PositiveIntegerField(null=True),
        ),
        migrations.AddField(
            model_name='jobevent',
            name='untold',
            field=models.CharField(blank=True, choices=[('started', 'Started'), ('ended', 'Ended'), ('failed', 'Failed'), ('preempted', 'Preempted')], max_length=16),
        ),
        migrations.AddField(
            model_name='worker',
            name='step_port',
            field=models.PositiveIntegerField(null=True),
        ),
        migrations.AlterField(
            model_name='attempt',
            name='outcome',
            field=models.CharField(choices=[('succeeded', 'Succeeded'), ('failed', 'Failed'), ('cancelled', 'Cancelled'), ('preempted', 'Preempted'), ('timed_out', 'Timed Out'), ('launch_failed', 'Launch Failed'), ('lost', 'Lost'), ('requeued', 'Requeued')], max_length=16, null=True),
        ),
        migrations.AddIndex(
            model_name='jobevent',
            index=models.Index(condition=models.Q(('untold', ''), _negated=True), fields=['id'], name='untold'),
        ),
        migrations.AddField(
            model_name='dependency',
            name='job',
            field=models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='dependencies', to='jobs.job'),
        ),
        migrations.AddField(
            model_name='dependency',
            name='on',
            field=models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='dependents', to='jobs.job'),
        ),
        migrations.AddField(
            model_name='snapshot',
            name='owner',
            field=models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to=settings.AUTH_USER_MODEL),
        ),
        migrations.AddField(
            model_name='job',
            name='snapshot',
            field=models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='jobs', to='jobs.snapshot'),
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(fields=['hold', 'state'], name='jobs_job_hold_278879_idx'),
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(fields=['parent', 'state', 'hold'], name='jobs_job_parent__e1921c_idx'),
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(condition=models.Q(('is_sweep', True)), fields=['state'], name='sweeps'),
        ),
        migrations.AddConstraint(
            model_name='job',
            constraint=models.UniqueConstraint(fields=('parent', 'task_index'), name='one_task_an_index'),
        ),
        migrations.AddField(
            model_name='template',
            name='owner',
            field=models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='templates', to=settings.AUTH_USER_MODEL),
        ),
        migrations.AddField(
            model_name='template',
            name='team',
            field=models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='templates', to='accounts.team'),
        ),
        migrations.AddIndex(
            model_name='dependency',
            index=models.Index(condition=models.Q(('met', None)), fields=['on'], name='undecided'),
        ),
        migrations.AddConstraint(
            model_name='template',
            constraint=models.UniqueConstraint(fields=('owner', 'name'), name='one_template_a_name'),
        ),
    ]
