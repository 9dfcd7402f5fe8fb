# One image for the broker and the sites. docs/operating.md says what each party puts on its node.
apiVersion: kuscia.secretflow/v1alpha1
kind: AppImage
metadata:
  name: fedmq
spec:
  image:
    # Your image: built FROM that of deploy/Containerfile, with the training command at /opt/train.
    name: registry.example.org/fedmq-trainer
    tag: "1"
  configTemplates:
    task-config.conf: |
      {
        "task_id": "{{.TASK_ID}}",
        "task_input_config": "{{.TASK_INPUT_CONFIG}}",
        "task_cluster_def": "{{.TASK_CLUSTER_DEFINE}}",
        "allocated_ports": "{{.ALLOCATED_PORTS}}"
      }
    # Read from each node's encrypted config; empty if the party has no such entry. Triple braces
    # insert a value without escaping.
    site.kit: "{{{.FEDMQ_SITE_KIT}}}"
    broker.key: "{{{.FEDMQ_BROKER_KEY}}}"
    roster.json: "{{{.FEDMQ_ROSTER}}}"
  deployTemplates:
    - name: fedmq
      replicas: 1
      spec:
        restartPolicy: Never
        containers:
          - name: fedmq
            workingDir: /data
            command: [/opt/fedmq/bin/fedmq]
            # Kuscia mounts the node's /home/kuscia/var/storage at the same path, in every task.
            # Only its data/ subdirectory persists across a node upgrade.
            args:
              - kuscia
              - /etc/fedmq/task-config.conf
              - --kit=/etc/fedmq/keys/site.kit
              - --models=/home/kuscia/var/storage/data/fedmq/models
              - --state=/home/kuscia/var/storage/data/fedmq/state
              - --
              - /opt/train
            # These default to paths next to the kit, which is mounted read-only.
            env:
              - {name: FEDMQ_SENT_LOG, value: /home/kuscia/var/storage/data/fedmq/state/sent.jsonl}
              - {name: FEDMQ_UNMASKED, value: /home/kuscia/var/storage/data/fedmq/state/unmasked}
              - {name: FEDMQ_RECEIPTS, value: /home/kuscia/var/storage/data/fedmq/state/receipts}
            configVolumeMounts:
              - {mountPath: /etc/fedmq/task-config.conf, subPath: task-config.conf}
              - {mountPath: /etc/fedmq/keys/site.kit, subPath: site.kit}
              - {mountPath: /etc/fedmq/keys/broker.key, subPath: broker.key}
              - {mountPath: /etc/fedmq/keys/roster.json, subPath: roster.json}
            ports:
              - {name: fed, protocol: HTTP, scope: Cluster}
