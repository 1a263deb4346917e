FROM python:3.11-slim
WORKDIR /src
COPY requirements.lock .
RUN pip install --no-cache-dir --no-deps -r requirements.lock
COPY . .
RUN pip install --no-cache-dir --no-deps --no-build-isolation . \
    && useradd --system gpuyard \
    && install -d -o gpuyard -m 700 /data
USER gpuyard
WORKDIR /data
ENV GPUYARD_DATA_DIR=/data
ENTRYPOINT ["gpuyard-server"]
CMD ["web", "--host", "0.0.0.0"]
