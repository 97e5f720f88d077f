# A fixed pool behind TLS and a bearer token.
tls: {secretName: maskd-tls}
token: {secretName: maskd-token}
