FROM python:3.11-slim-bookworm AS build
# The ldap extra builds against OpenLDAP's headers.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev libldap-dev libsasl2-dev
RUN python -m venv /opt/gpuyard
WORKDIR /src
COPY requirements.lock .
RUN /opt/gpuyard/bin/pip install --no-cache-dir --no-deps -r requirements.lock
RUN /opt/gpuyard/bin/pip install --no-cache-dir django-auth-ldap==5.4.0 python-ldap==3.4.8
COPY . .
RUN /opt/gpuyard/bin/pip install --no-cache-dir --no-deps --no-build-isolation .

FROM python:3.11-slim-bookworm
# The account's number is fixed, since the volumes outlive the image.
RUN apt-get update && apt-get install -y --no-install-recommends libldap-2.5-0 libldap-common \
    && rm -r /var/lib/apt/lists \
    && useradd --system --uid 999 --create-home gpuyard \
    && install -d -o gpuyard -m 700 /data /secrets /nodes
COPY --from=build /opt/gpuyard /opt/gpuyard
USER gpuyard
WORKDIR /data
ENV GPUYARD_DATA_DIR=/data PATH=/opt/gpuyard/bin:$PATH
ENTRYPOINT ["gpuyard-server"]
CMD ["web", "--host", "0.0.0.0"]
