FROM base
WORKDIR /app
COPY slug.py .
RUN cat /proc/sys/kernel/random/uuid >build-id
