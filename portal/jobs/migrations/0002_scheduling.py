from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('jobs', '0001_initial'),
    ]

    operations = [
        migrations.AddField(
            model_name='attempt',
            name='preempted_because',
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name='job',
            name='workload',
            field=models.CharField(blank=True, max_length=64),
        ),
        migrations.AlterField(
            model_name='attempt',
            name='outcome',
            field=models.CharField(choices=[('succeeded', 'Succeeded'), ('failed', 'Failed'), ('cancelled', 'Cancelled'), ('preempted', 'Preempted'), ('timed_out', 'Timed Out'), ('launch_failed', 'Launch Failed'), ('lost', 'Lost')], max_length=16, null=True),
        ),
    ]
