"""The routes for the dashboard, nodes, charts, the calendar and usage."""

from django.urls import path

from portal.web.cluster import (
    bridges,
    calendar,
    charts,
    dashboard,
    node_admin,
    node_sharing,
    nodes,
    usage,
)

urlpatterns = [
    path("", dashboard.dashboard, name="dashboard"),
    path("fragmentation/", dashboard.fragmentation, name="fragmentation"),
    path("nodes/", nodes.node_list, name="nodes"),
    path("add-node/", nodes.add, name="node-add"),
    path("node-sharing/", node_sharing.page, name="node-sharing"),
    path("nodes/<name>/", nodes.detail, name="node"),
    path("nodes/<name>/options/", nodes.set_options, name="node-options"),
    path("nodes/<name>/doctor/", node_admin.run_doctor, name="node-doctor"),
    path("nodes/<name>/variables/", node_admin.variables, name="node-variables"),
    path("nodes/<name>/retire/", nodes.retire, name="node-retire"),
    path("nodes/<name>/clear-fault/", nodes.clear_fault, name="node-clear-fault"),
    path("nodes/<name>/gpus/<path:uuid>/clear-fault/", nodes.clear_fault, name="gpu-clear-fault"),
    path("nodes/<name>/drain/", nodes.drain, name="node-drain"),
    path("nodes/<name>/resume/", nodes.resume, name="resume"),
    path("nodes/<name>/gpus/<path:uuid>/resume/", nodes.resume, name="resume"),
    path("nodes/<name>/gpus/<path:uuid>/allow/", nodes.allow, name="gpu-allow"),
    path("bridges/<name>/retire/", bridges.retire, name="bridge-retire"),
    path("charts/cluster/", charts.cluster, name="cluster-chart"),
    path("charts/nodes/<name>/", charts.node, name="node-chart"),
    path("charts/jobs/<int:pk>/", charts.job, name="job-chart"),
    path(f"charts/plotly-{charts.PLOTLY_VERSION}.js", charts.plotly, name="plotly"),
    path("calendar/", calendar.page, name="calendar"),
    path("calendar/<int:pk>/remove/", calendar.remove, name="reservation-remove"),
    path("usage/", usage.page, name="usage"),
]
